"""A result as text and as a file."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tilegrad as tg
from archives import members_of, rewrite
from capped import capped
from made_results import small_result
from onnx_models import Model
from tilegrad.formatting import format_bytes, format_joules, format_seconds
from tilegrad.results.tables import COLUMNS


@pytest.mark.parametrize(
    ("formatter", "value", "text"),
    [
        (format_bytes, 0, "0 B"),
        (format_bytes, 1023, "1,023 B"),
        (format_bytes, 3 * 2**29, "1.5 GiB"),
        (format_bytes, float("inf"), "unlimited"),
        (format_seconds, 999.9e-6, "1 ms"),
        (format_seconds, 7200, "7,200 s"),
        (format_joules, 0, "0 J"),
        (format_joules, 12.34e-6, "12.3 µJ"),
    ],
)
def test_quantities(formatter, value, text):
    assert formatter(value) == text


def test_the_text_summary_has_units_notes_and_the_excess():
    result = small_result()
    assert all(part in str(result) for part in ("tiny on pair", "52 ns", "8 nJ", "128 B", "A note."))
    over = replace(result, summary={**result.summary, "fits": False, "offchip_capacity_bytes": 100})
    assert "DOES NOT FIT: 28 B more" in str(over)


def views_only():
    model = Model()
    return tg.load_workload(model.proto(model.node("Transpose", model.input("x", [2, 3]))))


@pytest.fixture(scope="module")
def result():
    return tg.analyze({"model": "mlp", "config": {"features": 64, "hidden": [64]}}, "systolic_quad")


def all_that_shows(result, folder):
    """What each method gives, in a form that can be compared."""
    onchip, why = result.memories.memory[0], result.explain()
    figures = [
        result.gantt(),
        result.memory_plot(onchip),
        result.address_map(),
        result.roofline(),
        result.energy_plot(),
        result.module_plot(),
    ]
    tables = [result.live_at(), why.utilisation, why.critical_path, why.trials, why.step_trials, why.causes]
    tables += [tg.compare(result), result.breakdown("module")]
    files = [result.report(folder / "r.html"), result.save_trace(folder / "t.json"), *result.save_tables(folder)]
    return {
        "text": [str(result), repr(result), result._repr_html_(), result.headlines(), str(why), why._repr_html_()],
        "facts": [
            result.title,
            result.notes,
            result.removed,
            result.mapping,
            result.settings,
            result.trust,
            tg.audit(result),
        ],
        "summary": [(key, type(value), value) for key, value in result.summary.items()],
        "figures": [figure.to_json() for figure in figures],
        "tables": [(table.dtypes.tolist(), table.to_csv()) for table in tables],
        "files": [hash(path.read_bytes()) for path in files],
    }


@pytest.mark.parametrize("case", ["training", "nothing to schedule"])
def test_a_reloaded_result_shows_all_that_the_first_did(case, result, tmp_path):
    result = replace(result) if case == "training" else tg.analyze(views_only(), "edge_npu")
    expected = all_that_shows(result, tmp_path)
    loaded = tg.load_result(result.save(tmp_path / "r"))
    for name in COLUMNS:
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name), check_exact=True)
    assert all_that_shows(loaded, tmp_path) == expected
    assert loaded.save(tmp_path / "again").read_bytes() == (tmp_path / "r").read_bytes()


def test_what_needs_the_graph_says_so(result, tmp_path):
    loaded = tg.load_result(result.save(tmp_path / "r"))
    assert "analyse the step again to measure it" in loaded.explain().advice
    for needs_graph in (tg.verify, tg.scratch_table):
        with pytest.raises(tg.TilegradError, match="no graph"):
            needs_graph(loaded)
    assert tg.analyze(result.step, "systolic_quad", mapping=loaded.mapping).summary == result.summary


def test_added_columns_and_an_illegal_schedule_are_kept(result, tmp_path):
    labels = pd.Series(["é\0", None] * len(result.tasks), dtype="str")
    tasks = result.tasks.assign(label=labels, big=-(2**63), share=np.nan, end_cycle=result.tasks.end_cycle + 10**9)
    edited = replace(result, tasks=tasks, summary={**result.summary, "fits": np.True_})
    loaded = tg.load_result(edited.save(tmp_path / "r"))
    pd.testing.assert_frame_equal(loaded.tasks, tasks)
    assert tg.audit(loaded) == tg.audit(edited) != []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tasks: tasks.drop(columns="core"), "no column core"),
        (lambda tasks: tasks.assign(macs=0.5), "tasks.macs holds float64"),
        (lambda tasks: tasks.iloc[1:], "names a task that is not in tasks"),
        (lambda tasks: tasks.assign(extra=object()), "tasks.extra holds object"),
    ],
)
def test_what_could_not_be_read_back_is_not_written(edit, message, result, tmp_path):
    with pytest.raises(tg.TilegradError, match=message):
        replace(result, tasks=edit(result.tasks)).save(tmp_path / "r")
    assert not list(tmp_path.iterdir())


def test_other_files_are_refused_for_what_they_are(result, tmp_path):
    path = result.save(tmp_path / "r")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(tg.TilegradError, match="damaged"):
        tg.load_result(path)
    rewrite(path, {"manifest.json": json.dumps({"format": "tilegrad result", "format_version": 99})})
    with pytest.raises(tg.TilegradError, match=r"result of format version 99, .* up to version 2\. Upgrade"):
        tg.load_result(path)
    with pytest.raises(tg.TilegradError, match="is a 'tilegrad checkpoint', not a tilegrad result"):
        tg.load_result(tg.Trainer(result.step).save(path))
    for bad in (tmp_path / "absent", tmp_path, "a\0b", "x" * 5000, None, 0, result):
        with pytest.raises(tg.TilegradError, match=r"Cannot read|path"):
            tg.load_result(bad)


def test_an_archive_that_was_zipped_again_opens(result, tmp_path):
    path = result.save(tmp_path / "r")
    assert tg.load_result(rewrite(path, members_of(path), zipfile.ZIP_DEFLATED)).tasks.equals(result.tasks)


@pytest.mark.parametrize(
    ("method", "declared_bytes", "message"),
    [
        (zipfile.ZIP_DEFLATED, None, "the limit is 20 times its size"),
        (zipfile.ZIP_DEFLATED, 100, "damaged"),
        (zipfile.ZIP_BZIP2, 100, "other than Deflate"),
    ],
)
def test_a_zip_bomb_is_refused_unopened(method, declared_bytes, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "r", "w", method, compresslevel=1) as archive:
        archive.writestr("manifest.json", bytes(40 << 20))
        archive.filelist[0].file_size = declared_bytes or 40 << 20
    with pytest.raises(tg.TilegradError, match=message):
        capped(tg.load_result, tmp_path / "r", mebibytes=32)


@pytest.mark.parametrize(
    ("rows", "message"), [(2**60, "has 100,000 B, not"), (100_000, "10,000,0.* characters .* 500,000,000")]
)
def test_a_table_that_would_swell_is_refused(rows, message, result, tmp_path):
    members = members_of(result.save(tmp_path / "r"))
    manifest = json.loads(members["manifest.json"])
    manifest["tables"]["energy"] = {"rows": rows, "columns": {"kind": {"dtype": "int8", "texts": ["x" * 100_000]}}}
    rewrite(tmp_path / "r", members | {"manifest.json": json.dumps(manifest), "energy/0": bytes(100_000)})
    with pytest.raises(tg.TilegradError, match=message):
        capped(tg.load_result, tmp_path / "r", mebibytes=128)
