"""YAML and quantities as people write them."""

import pytest

from tilegrad import TilegradError
from tilegrad.files import units
from tilegrad.files.schema import Count, Listed, Schema, Versioned, validate
from tilegrad.files.yaml import parse_yaml, read_yaml

TEXT = "name: café  # a comment\nsizes: [1_000, 1e3, 010]\nbase: &base {a: 1, b: 2}\nmore: {b: 3, <<: *base}\n"
DATA = {"name": "café", "sizes": [1000, 1000.0, 10], "base": {"a": 1, "b": 2}, "more": {"a": 1, "b": 3}}


class Stage(Schema):
    batch_size: Count


class Plan(Versioned):
    stages: Listed[Stage]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    path = tmp_path / "mon fichier é.yaml"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_yaml(path).data == DATA


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("comment", ["16\u00d716 \u00b1 2 \u00b0C", "\u2014" * 80, "=-*" * 40])
def test_a_comment_full_of_symbols(tmp_path, encoding, comment):
    (tmp_path / "file.yaml").write_bytes(f"# {comment}\n{TEXT}".encode(encoding))
    assert read_yaml(tmp_path / "file.yaml").data == DATA


def test_json_indented_with_tabs():
    assert parse_yaml('{\n\t"a": [1,\n\t\t2e3],\n\t"b":null\n}').data == {"a": [1, 2000], "b": None}


def test_text_pasted_from_a_page(tmp_path):
    (tmp_path / "pasted.yaml").write_text("```yaml\na:\n\xa0\xa0b: e\u0301\n```\n", encoding="utf-8")
    document = read_yaml(tmp_path / "pasted.yaml")
    assert (document.data, document.lines["a", "b"]) == ({"a": {"b": "\xe9"}}, 3)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("a: [onnx::Gemm_1, dense/BiasAdd:0]", {"a": ["onnx::Gemm_1", "dense/BiasAdd:0"]}),
        ('{"a": "\\ud83d\\ude00"}', {"a": "\U0001f600"}),
        ('// mine\n{"a": "b //c", // why: so\n"d": 1}', {"a": "b //c", "d": 1}),
        ("a: [256,128]\nb: {x: 1,2: y}", {"a": [256, 128], "b": {"x": 1, 2: "y"}}),
        ("a: &x 1\nb: &x 2\nc: *x\n---", {"a": 1, "b": 2, "c": 2}),
        ("a: !!str 010\nb: 010", {"a": "010", "b": 10}),
        ("<<: [{a: 1, b: 1}, {A: 2, c: 2}]\nB: 3", {"a": 1, "B": 3, "c": 2}),
    ],
)
def test_valid_yaml(text, data):
    assert parse_yaml(text).data == data


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: duplicate key 'a', first given on line 1"),
        ("a:\n\tb: 1", "line 2: a tab"),
        ("a: [1, 2", "not valid YAML"),
        ("# nothing", "is empty"),
        ("a: 1\n---\nb: 2", "line 3: a second document"),
        ("a: !!python/name:len ''", "tag"),
        ("a: &sram 1\nb: *srma", "line 2: .*srma"),
        ('{\n\t"a": 1\n\t"b": 2\n}', "line 3: this is not valid YAML"),
        ("a: &a [*a]", "line 1: aliases expand past the limit"),
        ("a: 1\nb: \x07", "line 2: there is a character"),
        ("a: 1\nb: [4,096]", "line 2: the comma in '4,096'"),
        ("# \u6d4b\u91cf\nb: [4,096]", "line 2: the comma in '4,096'"),
        ("a: {energy: 0,5 pJ}", "line 1: the comma in '0,5 pJ'"),
        ("a: {batch:8}", "space after the colon"),
        ("frozen: *.bias", "in quotes"),
        ("a: {K: *}", "in quotes"),
        ('a: [b:c, "\\UFFFFFFFF"]', "not valid YAML"),
    ],
)
def test_refused_yaml(text, message):
    with pytest.raises(TilegradError, match=message):
        parse_yaml(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x08\x07\x12\x00\x00", "not text"),
        (b"PK\x03\x04\x14", "save the sheet as CSV"),
    ],
)
def test_refused_files(tmp_path, content, message):
    (tmp_path / "file.yaml").write_bytes(content)
    with pytest.raises(TilegradError, match=message):
        read_yaml(tmp_path / "file.yaml")


def test_keys_in_any_case_and_a_lone_item_for_a_list():
    assert validate(parse_yaml("STAGES: {Batch Size : 8}"), Plan).stages == [Stage(batch_size=8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "stages:\n- batch_size: 1\n- bach_size: 2",
            "line 3: stages.1.bach_size: unknown key. Did you mean 'batch_size'",
        ),
        ("Stages:\n- Batch-Size: 0", "line 2: stages.0.batch_size: should be greater than 0"),
        ("stages:\n- batch_size: true", "should be a number"),
        ("stages: []\nSTAGES: []", "line 2: STAGES: duplicate key"),
        ("format_version: 1", "stages: this key is required"),
        ("novel: 1\nformat_version: 2", "line 2: format_version: version 2 is newer"),
    ],
)
def test_schema_errors_name_line_and_field(text, message):
    with pytest.raises(TilegradError, match=message):
        validate(parse_yaml(text), Plan)


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (units.parse_size, "2MiB", 2 * 2**20),
        (units.parse_size, " 2 MB", 2e6),
        (units.parse_size, "1_000 bytes", 1000),
        (units.parse_size, "1.5e3 kB", 1.5e6),
        (units.parse_size, "8 Mb", 1e6),
        (units.parse_bandwidth, "8 Gb/s", units.Bandwidth(1e9, False)),
        (units.parse_bandwidth, "8 Gbps", units.Bandwidth(1e9, False)),
        (units.parse_bandwidth, "8 GBps", units.Bandwidth(8e9, False)),
        (units.parse_bandwidth, "128 bits per cycle", units.Bandwidth(16, True)),
        (units.parse_frequency, "800mhz", 8e8),
        (units.parse_power, "1 \u00b5W", 1e-6),
        (units.parse_energy, "1 pJ/MAC", 1e-12),
        (units.parse_energy_per_byte, "1 pJ / bit", 8e-12),
    ],
)
def test_quantities(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (units.parse_size, 1024, "no unit"),
        (units.parse_size, "2 mb", "bits or bytes"),
        (units.parse_size, "1,024 KiB", "comma"),
        (units.parse_bandwidth, "8 gb/s", "bits or bytes"),
        (units.parse_count, "1.5", "whole number"),
        (units.parse_size, "0 B", "greater than zero"),
        (units.parse_size, "-1 B", "greater than zero"),
        (units.parse_size, "1e999 B", "outside the limits"),
        (units.parse_size, float("nan"), "not a finite number"),
        (units.parse_bandwidth, "900 GB", "does not suit"),
        (units.parse_power, "5 MW", "does not suit"),
        (units.parse_energy_per_byte, "5 pJ", "pJ/bit"),
    ],
)
def test_refused_quantities(parse, value, message):
    with pytest.raises(TilegradError, match=message):
        parse(value)


def test_an_alias_in_a_list_has_its_own_line():
    assert parse_yaml("d: &d\n  a: 1\nx:\n  - 1\n  - *d").lines["x", "1"] == 5


def test_rare_scalars():
    assert parse_yaml('a: ["\\ud83d\\ude00", x!y:z, +.inf]').data == {"a": ["\U0001f600", "x!y:z", float("inf")]}
