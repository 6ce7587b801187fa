"""Timing tables as people save them."""

import pytest

from tilegrad import TilegradError
from tilegrad.calibration.table import read_table


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "timings.csv"
    path.write_bytes(text.encode(encoding))
    return read_table(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("delimiter", "time"), [(",", "0.5"), (",", '"0,5"'), (";", "0,5"), ("\t", "0,5")])
def test_saved_forms(tmp_path, encoding, delimiter, time):
    lines = ["Timings, mine||", '# 5" card', "", " Op | M|Time ms|", "||", f"café|64| {time}|", "# more", "gemm|8"]
    table = read(tmp_path, "\r\n".join(lines).replace("|", delimiter), encoding)
    assert table.to_dict("index") == {
        6: {"op": "café", "m": "64", "time_ms": "0.5"},
        8: {"op": "gemm", "m": "8", "time_ms": ""},
    }


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("m;t\n1;1,024\n2;0,5", ["1.024", "0.5"]),
        ("sep=;\nm;t\n1;1.024\n2;2.048,5", ["1024", "2048.5"]),
        ('m,t\n1,"1,024"\n2,0.5', ["1024", "0.5"]),
        ("Runs, V100\nBatch, 8\nm,t\n1,1.024\n2,1e-3", ["1.024", "1e-3"]),
        ("m;t\n1;1,5E-03", ["1.5E-03"]),
        ("Runs, V100\nSizes, 64, 128\nm;n;t\n1;2;0,5", ["0.5"]),
        ("Cold, warm, median, of ten\nm;t\n1;0,5\nTotal, mine", ["0.5", ""]),
        ('"op\nkind",m,t\ngemm,1,0.5', ["0.5"]),
        ("op; kind,m,t\ngemm,1,0.5", ["0.5"]),
        ("t,\tm\n0.5,\t1", ["0.5"]),
        ("m,t\n", []),
    ],
)
def test_numbers(tmp_path, text, numbers):
    assert list(read(tmp_path, text)["t"]) == numbers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nm,Time ms,time_ms\n1,2,3", "line 2: the column 'time_ms' appears twice"),
        ("m;t\n1;2\n1,024;3", "line 3: '1,024' may mean 1024 or 1.024"),
        ("m;t\n1.024;3", "line 2: '1.024' may mean 1.024 or 1024"),
        ("m,t\n1,2\n1,0,5", "line 3: 3 cells stand under a header of 2"),
        ("1,2\n3,4", "has no header"),
        ("", "has no header"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(TilegradError, match=message):
        read(tmp_path, text)
