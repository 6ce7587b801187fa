"""A spoilt checkpoint, result or sweep point gives something usable or a `TilegradError`."""

import os
import random
from collections import Counter

import pytest

import tilegrad as tg
from archives import mutate_archive, mutated_bytes, mutated_json
from capped import capped
from training_models import batch_for

SCALE = int(os.environ.get("TILEGRAD_FUZZ", 1))
RECIPE = {"model": "mlp", "config": {"features": 4, "hidden": [4], "classes": 2, "dropout": 0.25}, "dims": {"batch": 4}}


def outcomes(attempt, rounds):
    found = Counter()
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
            found["used"] += 1
        except tg.TilegradError:
            found["refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return found


def checkpoints(folder, rounds):
    step = tg.with_precision(tg.load_workload(RECIPE), "fp16")
    trainer, batch = tg.Trainer(step, loss_scale=tg.LossScale(2**18, on_overflow="retry")), batch_for(step)
    trainer.step(batch)
    source = trainer.save(folder / "source")

    def attempt(chance):
        resumed = tg.Trainer(step).load(mutate_archive(source, folder / "mutant", chance))
        resumed.step(batch)
        if chance.random() < 0.2:
            resumed.loss_scale_plot()
            resumed.load(resumed.save(folder / "again"))

    return outcomes(attempt, rounds)


def results(folder, rounds):
    result = tg.analyze(RECIPE | {"optimizer": "sgd"}, "edge_npu")
    str(result.explain())
    source = result.save(folder / "source")
    uses = (
        tg.audit,
        tg.compare,
        tg.Result.gantt,
        tg.Result.memory_plot,
        tg.Result.address_map,
        tg.Result.roofline,
        tg.Result.energy_plot,
        tg.Result.live_at,
        lambda loaded: (str(loaded), loaded._repr_html_(), loaded.explain()._repr_html_()),
        lambda loaded: loaded.report(folder / "report.html"),
        lambda loaded: loaded.save_trace(folder / "trace.json"),
        lambda loaded: loaded.save_tables(folder, "parquet"),
        lambda loaded: tg.load_result(loaded.save(folder / "again")),
        lambda loaded: tg.save_mapping(loaded.mapping, folder / "mapping.yaml"),
    )

    def attempt(chance):
        loaded = tg.load_result(mutate_archive(source, folder / "mutant", chance))
        for use in uses if SCALE > 1 else chance.sample(uses, 2):
            use(loaded)

    return outcomes(attempt, rounds)


def sweep_points(folder, rounds):
    step, chip = tg.load_workload(RECIPE | {"loss": "none"}), tg.load_accelerator("edge_npu")

    def sweep():
        return tg.sweep(step, chip, {"fusion": ["off", "of"]}, store=folder, processes=1, progress=False)

    sweep()
    sources = {path: path.read_bytes() for path in sorted(folder.iterdir())}

    def attempt(chance):
        spoilt, mutate = chance.choice(list(sources)), chance.choice([mutated_bytes, mutated_json, mutated_json])
        for path, content in sources.items():
            path.write_bytes(mutate(content, chance) if path == spoilt else content)
        table = sweep()
        assert (table.error.isna() == table.latency_cycles.notna()).all()
        tg.pareto_front(table)

    return outcomes(attempt, rounds)


@pytest.mark.parametrize(("fuzz", "rounds"), [(checkpoints, 100), (results, 30), (sweep_points, 25)])
def test_a_mutant_is_used_or_refused(fuzz, rounds, tmp_path):
    found = capped(fuzz, tmp_path, rounds * SCALE, seconds=30 * SCALE)
    assert found["used"] > rounds // 10
    assert found["refused"] > rounds // 10 or fuzz is sweep_points  # a damaged point is analysed again
