"""Every call that writes a file does so atomically, keeps permissions, and refuses a bad path."""

import os
import stat

import pandas as pd
import plotly.graph_objects as go
import pytest

import tilegrad as tg

RECIPE = {"model": "mlp", "config": {"features": 4, "hidden": [4]}, "optimizer": "sgd"}
WRITERS = {
    "a.result": lambda result, path: result.save(path),
    "a.checkpoint": lambda result, path: tg.Trainer(result.step).save(path),
    "a.html": lambda result, path: result.report(path),
    "a.json": lambda result, path: result.save_trace(path),
    "a.csv": lambda result, path: tg.save_table(result.tasks, path),
    "a.parquet": lambda result, path: tg.save_table(result.tasks, path),
    "a.svg": lambda result, path: tg.save_figure(go.Figure(), path),
    "mapping.yaml": lambda result, path: tg.save_mapping(result.mapping, path),
    "chip.yaml": lambda result, path: tg.save_accelerator(tg.load_accelerator("edge_npu"), path),
}


@pytest.fixture(scope="module")
def result():
    return tg.analyze(RECIPE, "edge_npu")


@pytest.fixture(autouse=True)
def _without_drawing(monkeypatch):
    """Only the writing is under test, and a browser or Plotly's script would take most of the time."""
    monkeypatch.setattr("plotly.io.to_image", lambda *_, **__: b"<svg/>")
    monkeypatch.setattr("tilegrad.plots.report.get_plotlyjs", str)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_replaced_whole_or_not_at_all(name, result, tmp_path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    path, link = tmp_path / f"é {name}", tmp_path / name
    path.write_text("old")
    path.chmod(0o604)
    link.symlink_to(path)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        with pytest.raises(tg.TilegradError, match="No space left"):
            WRITERS[name](result, link)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old", "old"]
    assert WRITERS[name](result, str(link)) == link
    assert (path.read_bytes() != b"old", link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, True, 0o604)


@pytest.mark.parametrize("name", WRITERS)
def test_a_bad_path_is_refused(name, result, tmp_path):
    for bad in (None, b"a", f"\0{name}", tmp_path / "absent" / name):
        with pytest.raises(tg.TilegradError):
            WRITERS[name](result, bad)
    assert not list(tmp_path.iterdir())


def test_what_is_no_plain_file_is_left_alone(result, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for bad in ("", 3, "\ud800", tmp_path, f"{tmp_path}/new/", *(tmp_path / n for n in ("pipe", "loop", "x" * 300))):
        with pytest.raises(tg.TilegradError, match=r"Cannot write|path"):
            result.save_trace(bad)
    for bad in (None, tmp_path / "pipe"):
        with pytest.raises(tg.TilegradError, match=r"path|folder"):
            result.save_tables(bad)
    path = result.save_trace(tmp_path / "kept")
    monkeypatch.setattr("os.access", lambda *_: False)  # root may write to anything
    with pytest.raises(tg.TilegradError, match="read-only"):
        result.save(path)


def test_any_frame_is_written_with_its_index(tmp_path):
    index = pd.MultiIndex.from_tuples([("=a", 1), ("b", 2)], names=["name", "size"])
    table = pd.DataFrame({("cycles", "max"): [3, 4], ("kind", ""): pd.Categorical(["@x", "y"])}, index)
    lines = tg.save_table(table, tmp_path / "t.csv").read_text("utf-8-sig").splitlines()
    assert lines == ["name,size,cycles max,kind", "'=a,1,3,'@x", "b,2,4,y"]
    labelled = pd.read_parquet(tg.save_table(pd.DataFrame({0: [1]}, ["first"]), tmp_path / "t.parquet"))
    assert labelled.to_dict("list") == {"index": ["first"], "0": [1]}
    for bad in ([1], pd.DataFrame([[1, 2]], columns=["a", "a"]), pd.DataFrame({"a": [1j]})):
        with pytest.raises(tg.TilegradError):
            tg.save_table(bad, tmp_path / "t.parquet")
