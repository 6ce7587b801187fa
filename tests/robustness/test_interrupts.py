"""Ctrl-C at any moment leaves every object usable."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import tilegrad as tg
from capped import capped
from onnx_models import Model
from training_models import batch_for

SCALE = int(os.environ.get("TILEGRAD_FUZZ", 1))
RECIPE = {"model": "mlp", "config": {"features": 4, "hidden": [4], "classes": 2, "dropout": 0.25}, "dims": {"batch": 4}}
FORWARD = {**RECIPE, "loss": "none"}


def interrupt(call, moment):
    """Call, with a `KeyboardInterrupt` at that moment if the call lasts so long. Gives the moments that passed.

    The moments are those at which Python looks for a signal: as a function starts, and after one written in C.
    """
    clock, process = itertools.count(), os.getpid()

    def watch(frame, event, _argument):
        is_moment = event in ("call", "c_return") and frame.f_code is not interrupt.__code__
        if is_moment and next(clock) == moment and os.getpid() == process:
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        call()
    except KeyboardInterrupt as error:
        interrupt.last = error  # a notebook keeps the traceback, and so every frame in it
    finally:
        sys.setprofile(None)
    return next(clock)


def interrupted(prepare, count, ends=0):
    """Interrupts a call at seeded moments, and at its first and last few. `prepare` gives it afresh each time."""
    prepare()()  # the first call may import modules
    length = interrupt(prepare(), None)
    moments = [*random.Random(0).sample(range(length), min(count * SCALE, length))]
    for moment in [*moments, *range(ends), *range(length - ends, length)]:
        interrupt(prepare(), moment)
        yield moment


def forget_all():
    """Empty the caches, so that the next analysis is interrupted while it fills them."""
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith("tilegrad.") else ():
            if hasattr(member, "cache_clear"):
                member.cache_clear()


def steps(folder):
    step, now = tg.with_precision(tg.load_workload(RECIPE), "fp16"), {}
    batches = [[batch_for(step, 1)], [batch_for(step, 2), batch_for(tg.load_workload(step, {"batch": 3}))]]
    reference = tg.Trainer(step, loss_scale=tg.LossScale(2**18, on_overflow="retry", growth_interval=1))
    saved = []
    for number in range(3):
        reference.step(batches[number % 2])
        saved.append(reference.save(folder / str(number)))

    def prepare():
        # A copy of the graph has no plans yet, and no graphs for other dimensions.
        now["trainer"] = tg.Trainer(tg.load_workload(step, {"batch": 4})).load(saved[0])
        return partial(now["trainer"].step, batches[1])

    seen = set()
    for moment in interrupted(prepare, 10, ends=2):
        trainer = now["trainer"]
        done = len(trainer.history)
        seen.add(done)
        assert trainer.save(folder / "now").read_bytes() == saved[done - 1].read_bytes(), moment
        for number in range(done, 3):
            trainer.step(batches[number % 2])
        assert trainer.save(folder / "now").read_bytes() == saved[2].read_bytes(), moment
    assert 1 in seen


def analyses(_folder, effort="quick", count=5):
    analyze = partial(tg.analyze, tg.load_workload(FORWARD), tg.load_accelerator("edge_npu"), progress=False)
    expected = analyze(effort=effort)

    def prepare():
        forget_all()
        return partial(analyze, effort=effort)

    for moment in interrupted(prepare, count):
        assert gc.isenabled(), moment
        again = analyze(effort=effort)
        assert (again.summary, again.tasks.equals(expected.tasks)) == (expected.summary, True), moment


def thorough_analyses(folder):
    analyses(folder, "thorough", count=1)


def ends_of_analyses(_folder):
    """There the garbage collector is paused and resumed. A refusal makes the call short."""

    def analyze():
        with contextlib.suppress(tg.TilegradError):
            tg.analyze(step, chip, fusion="unknown")

    step, chip = tg.load_workload(FORWARD), tg.load_accelerator("edge_npu")
    for moment in interrupted(lambda: analyze, 0, ends=20):
        assert gc.isenabled(), moment


def replays(_folder):
    result = tg.analyze(FORWARD, "edge_npu")
    expected = tg.verify(result)
    for moment in interrupted(lambda: partial(tg.verify, result), 8):
        assert tg.verify(result) == expected, moment
    assert expected.ok


def runs(folder):
    model, weight, x, now = Model(), np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([[1, 2]] * 3), {}
    output = model.node("MatMul", model.input("x", ["n", 2]), model.constant(weight, "fc.weight"))
    onnx.save(model.proto(output), folder / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)

    def prepare():
        now["graph"] = tg.load_workload(folder / "m.onnx", {"n": 1})
        return partial(tg.run, now["graph"], {"x": x})

    for moment in interrupted(prepare, 60):
        assert tg.run(now["graph"], {"x": x})[output].tolist() == [[6, 9, 12]] * 3, moment


def lazy_weights(folder):
    model, weight = Model(), np.float32([[1, 2], [3, 4]])
    output = model.node("MatMul", model.input("x", [1, 2]), model.constant(weight, "fc.weight"))
    onnx.save(model.proto(output), folder / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    read = partial(tg.load_workload(folder / "m.onnx").value, "fc.weight")
    for moment in interrupted(lambda: read, 10_000):  # at every moment
        assert read().tolist() == [[1, 2], [3, 4]], moment


def saves(folder):
    result, path = tg.analyze(FORWARD, "edge_npu"), folder / "file"
    trainer = tg.Trainer(tg.load_workload(RECIPE))
    for save, count in ((trainer.save, 100), (result.save, 5)):
        whole, seen = save(path).read_bytes(), set()
        for _ in interrupted(lambda save=save: path.write_bytes(b"old") and partial(save, path), count, ends=8):
            assert list(folder.iterdir()) == [path]
            seen.add(path.read_bytes())
        assert seen == {b"old", whole}


def loads(folder):
    step, now = tg.load_workload(RECIPE), {}
    trained = tg.Trainer(step, 0.5, 8)
    trained.step(batch_for(step))
    source = trained.save(folder / "source")
    states = {source.read_bytes(), tg.Trainer(step).save(folder / "now").read_bytes()}

    def prepare():
        now["trainer"] = tg.Trainer(step)
        return partial(now["trainer"].load, source)

    for moment in interrupted(prepare, 20, ends=4):
        assert now["trainer"].save(folder / "now").read_bytes() in states, moment


def sweeps(folder):
    step, chip = tg.load_workload(FORWARD), tg.load_accelerator("edge_npu")
    sweep = partial(tg.sweep, step, chip, {"seed": [0, 1, 2]}, processes=2, progress=False)
    expected, stores = sweep(processes=1), []

    def prepare():
        stores.append(folder / str(len(stores)))
        return partial(sweep, store=stores[-1])

    for moment in interrupted(prepare, 6):
        assert not multiprocessing.active_children(), moment
        assert sweep(store=stores[-1], processes=1).equals(expected), moment


@pytest.mark.parametrize(
    "calls",
    [steps, analyses, thorough_analyses, ends_of_analyses, replays, runs, lazy_weights, saves, loads, sweeps],
)
def test_work_goes_on_after_an_interrupt(calls, tmp_path):
    capped(calls, tmp_path, seconds=30 * SCALE)


_SLOW_SWEEP = """
import os, sys, time, tilegrad as tg
from tilegrad.studies.sweeps.jobs import Job

def analyse_or_hang(job, analyse=Job.__call__):
    if job.options["seed"] < 2:
        return analyse(job)
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

Job.__call__ = analyse_or_hang
try:
    tg.sweep({recipe}, "edge_npu", {{"seed": range(6)}}, store=sys.argv[1], processes=2, progress=False)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()  # lives on, as a notebook does
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker sees the patch")
def test_a_real_interrupt_stops_busy_workers_and_keeps_finished_points(tmp_path):
    command = [sys.executable, "-c", _SLOW_SWEEP.format(recipe=FORWARD), tmp_path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    default_handler = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    with subprocess.Popen(command, text=True, start_new_session=True, preexec_fn=default_handler, **pipes) as child:
        try:
            workers = [int(child.stdout.readline()) for _ in range(2)]
            os.killpg(child.pid, signal.SIGINT)  # as a terminal and Jupyter do
            assert child.stdout.readline() == "interrupted\n"
            assert not any(os.path.exists(f"/proc/{worker}") for worker in workers)
            assert child.communicate() == ("", "")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    assert len(list(tmp_path.iterdir())) == 2
