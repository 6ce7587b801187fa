"""Timing tables as people save them."""

import pytest

from tilegrad import TilegradError, TilegradWarning
from tilegrad.calibration.table import read_table
from tilegrad.calibration.timings import read_timings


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


@pytest.mark.parametrize(
    ("text", "last_row"),
    [
        ("M,N,T\nSmall kernels\n1,2,3", {"m": "1", "n": "2", "t": "3"}),
        ("M;N;T\nSmall, square kernels\n1;2;4,5", {"m": "1", "n": "2", "t": "4.5"}),
        ("M;Time (ms, mean, warm)\n1;0,5", {"m": "1", "time_ms,_mean,_warm": "0.5"}),
        ("Timings, T4, warm, mean\nM;T\n1,5;0,5", {"m": "1.5", "t": "0.5"}),
        ('M,Note\n1,a;"b', {"m": "1", "note": 'a;"b'}),
        ('M\tNote\n1\tsee, "foo', {"m": "1", "note": 'see, "foo'}),
        ("# m,t\n# run 1\n1,2", {"m": "1", "t": "2"}),
        ("m;t\n1;8,5 us", {"m": "1", "t": "8.5 us"}),
        ("Mine\nm,t\n1,2\nMine\nM,T", {"m": "1", "t": "2"}),
        ("m,Time (\u00b5s),ok" + "\n1,2,\u2713" * 30, {"m": "1", "time_us": "2", "ok": "\u2713"}),
        ("m,Time (\u03bcs)\n1,2", {"m": "1", "time_us": "2"}),
        ("m,device" + "\n1,V100\u00ae" * 200, {"m": "1", "device": "V100\u00ae"}),
    ],
)
def test_notes_and_symbols_do_not_mislead(tmp_path, text, last_row):
    assert read(tmp_path, text).iloc[-1].to_dict() == last_row


def timings(tmp_path, text):
    (tmp_path / "timings.csv").write_text(text, encoding="utf-8")
    return read_timings(tmp_path / "timings.csv")


def test_a_column_that_is_not_read_has_no_say_in_the_decimal_mark(tmp_path):
    with pytest.raises(TilegradError, match=r"may mean 4125 or 4\.125"):
        timings(tmp_path, "dtype;m;n;k;latency_ms;cuda\nfp32;8;8;8;4,125;12.1")


def test_a_misnamed_column_of_operators_is_reported(tmp_path):
    with pytest.warns(TilegradWarning, match="not read: .*operation"):
        timings(tmp_path, "Operation,dtype,m,n,k,latency_us\nsoftmax,fp32,8,8,8,40")


def test_numpys_default_format(tmp_path):
    (timing,) = timings(tmp_path, "# bits,m,n,k,latency_s\n" + ",".join(f"{each:.18e}" for each in (32, 8, 4, 2, 0.5)))
    assert (timing.kernel.inputs, timing.measured_s) == (((8, 2), (2, 4)), 0.5)


def test_a_row_with_no_device_is_not_a_second_device(tmp_path):
    with pytest.raises(TilegradError, match="row 3 has no device"):
        timings(tmp_path, "dtype,m,n,k,latency_us,device\nfp32,8,8,8,4,T4\nTotal")
