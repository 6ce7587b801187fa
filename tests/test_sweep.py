"""Sweeps: the table, the store, local processes and a real Dask cluster on loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import tilegrad as tg
from tilegrad.sweeps.jobs import Job

GRID = {"dims.batch": [1, 8, 0], "precision": ["fp32", "fp16"], "offchip.bandwidth": ["8 GB/s", "64 GB/s"]}
LONG_GRID = {"dims.batch": list(range(1, 17))}


def sweep(grid=GRID, workload="mlp", chip="edge_npu", **options):
    return tg.sweep(workload, chip, grid, progress=False, **options)


def analyses(monkeypatch):
    calls, run = [], Job.__call__
    monkeypatch.setattr(Job, "__call__", lambda job: calls.append(job.key) or run(job))
    return calls


def wait_for_points(store, count):
    deadline = time.monotonic() + 120
    while len(list(store.glob("*.json"))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_row_is_the_analysis_of_its_point():
    table = sweep(processes=2)
    step = tg.with_precision(tg.load_workload("mlp", dims={"batch": 8}), "fp16")
    summary = tg.analyze(
        step, tg.with_changes(tg.load_accelerator("edge_npu"), {"offchip.bandwidth": "8 GB/s"})
    ).summary
    assert list(table.columns[:3]) == list(GRID)
    assert table.iloc[6].to_dict() == {**dict(zip(GRID, (8, "fp16", "8 GB/s"), strict=True)), **summary, "error": None}
    assert table.error.notna().tolist() == [False] * 8 + [True] * 4
    pd.testing.assert_frame_equal(table, sweep(processes=1))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"precison": ["fp16"]}, "Did you mean 'precision'"),
        ({"sram.sise": ["1 MiB"]}, "Did you mean 'sram.size'"),
        ({"dims.batch": []}, "no values"),
        ({"dims.batch": range(1000), "seed": range(1000)}, "limit is 100,000"),
    ],
)
def test_a_bad_grid_is_refused(grid, message):
    with pytest.raises(tg.TilegradError, match=message):
        sweep(grid)


def test_the_store_serves_what_is_unchanged_and_nothing_else(tmp_path, monkeypatch):
    recipe, store, grid = tmp_path / "model.yaml", tmp_path / "store", {"dims.batch": [1, 2]}
    recipe.write_text("model: mlp\noptimizer: {kind: adam}\n")
    calls = analyses(monkeypatch)
    first = sweep(grid, recipe, store=store, processes=1)
    pd.testing.assert_frame_equal(sweep(grid, recipe, store=store, processes=1), first)
    assert len(calls) == 2
    recipe.write_text("model: mlp\noptimizer: {kind: sgd}\n")
    assert (sweep(grid, recipe, store=store, processes=1).peak_memory_bytes < first.peak_memory_bytes).all()
    faster = tg.with_changes(tg.load_accelerator("edge_npu"), {"clock": "3 GHz"})
    sweep(grid, recipe, faster, store=store, processes=1)
    sweep(grid, recipe, store=store, processes=1, fusion="off")
    assert len(calls) == 8


def test_damaged_and_newer_points(tmp_path):
    first = sweep({"dims.batch": [1]}, store=tmp_path)
    (path,) = tmp_path.glob("*.json")
    path.write_text("{")
    with pytest.warns(tg.TilegradWarning, match="damaged"):
        pd.testing.assert_frame_equal(sweep({"dims.batch": [1]}, store=tmp_path), first)
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(tg.TilegradError, match="format version 2"):
        sweep({"dims.batch": [1]}, store=tmp_path)


def test_a_killed_sweep_resumes_without_loss_or_repetition(tmp_path, monkeypatch):
    script = f"import tilegrad as tg; tg.sweep('mlp', 'edge_npu', {LONG_GRID}, store={str(tmp_path)!r}, processes=1)"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as process:
        wait_for_points(tmp_path, 2)
        process.kill()
    saved = len(list(tmp_path.glob("*.json")))
    calls = analyses(monkeypatch)
    resumed = sweep(LONG_GRID, store=tmp_path, processes=1)
    assert 0 < len(calls) == 16 - saved
    pd.testing.assert_frame_equal(resumed, sweep(LONG_GRID, processes=1))


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker sees the patch")
def test_a_point_that_kills_its_process_fails_alone(monkeypatch):
    run = Job.__call__
    monkeypatch.setattr(Job, "__call__", lambda job: os._exit(1) if job.graph.dims["batch"] == 3 else run(job))
    table = sweep({"dims.batch": list(range(1, 9))}, processes=2)
    assert table["dims.batch"][table.error.notna()].tolist() == [3]


def test_a_dask_cluster_that_loses_a_worker_gives_the_serial_table(tmp_path):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        victim, left = min(client.run(os.getpid).values()), []

        def kill_midway():
            wait_for_points(tmp_path, 2)
            os.kill(victim, signal.SIGKILL)
            left.append(16 - len(list(tmp_path.glob("*.json"))))

        killer = threading.Thread(target=kill_midway)
        killer.start()
        table = sweep(LONG_GRID, executor=client, store=tmp_path)
        killer.join()
    assert left[0] > 0
    pd.testing.assert_frame_equal(table, sweep(LONG_GRID, processes=1))
