"""`effort`, `objective` and `seed`."""

from dataclasses import replace

import pytest

import tilegrad as tg
from checkout import shared
from chips import chip
from fusion_cases import checked, fused_sources, perceptron
from random_graphs import random_chip, random_step

MEASURES = {
    "latency": lambda summary: summary["latency_cycles"],
    "energy": lambda summary: summary["energy_j"],
    "edp": lambda summary: summary["energy_j"] * summary["latency_cycles"],
}


def small_step():
    return tg.make_training(perceptron(), loss="mse")


@pytest.mark.parametrize("objective", MEASURES)
def test_thorough_is_never_worse_than_quick_and_sometimes_better(objective):
    ratios = []
    for step, accelerator in [(small_step(), chip(4, 2048)), (random_step(2), random_chip(2))]:
        quick, thorough = (
            MEASURES[objective](checked(step, accelerator, effort=effort, objective=objective).summary)
            for effort in ("quick", "thorough")
        )
        ratios.append(thorough / quick)
    assert max(ratios) <= 1
    assert min(ratios) < 1


def test_the_same_seed_gives_the_same_tables_and_the_mapping_gives_them_again():
    step, accelerator = small_step(), chip(3, 2048)
    first, second = (checked(step, accelerator, effort="thorough", seed=7) for _ in range(2))
    for table in ("tasks", "transfers", "buffers"):
        assert getattr(first, table).equals(getattr(second, table))
    assert checked(step, accelerator, mapping=first.mapping).summary == first.summary


def test_the_search_keeps_to_pins_and_to_fusion_off():
    mapping = {"Gemm0": {"cores": [1, 2], "split": {"K": 2}}}
    result = checked(perceptron(), chip(4, 2048), fusion="off", mapping=mapping, effort="thorough")
    assert sorted(result.tasks.core[result.tasks.node == "Gemm0"]) == ["core1", "core2"]
    assert {len(sources) for sources in fused_sources(result)} == {1}


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar_can_be_turned_off(progress, capsys):
    tg.analyze(perceptron(), chip(), effort="thorough", progress=progress)
    assert ("Searching" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("options", "reason"), [({"effort": "hard"}, "thorough"), ({"objective": "area"}, "edp"), ({"seed": 0.5}, "whole")]
)
def test_bad_options_are_refused(options, reason):
    with pytest.raises(tg.TilegradError, match=reason):
        tg.analyze(perceptron(), chip(), **options)


def test_a_pin_may_name_a_core_that_the_tuning_leaves_out():
    result = tg.analyze(small_step(), chip(4), mapping={"nodes": {"Gemm": {"cores": [3]}}, "tuning": {"most_cores": 1}})
    assert set(result.tasks.core[result.tasks.op_type == "Gemm"]) == {"core3"}
    assert tg.audit(result) == []


def test_a_number_is_a_position_among_cores_with_names_of_their_own():
    plain = chip(2)
    renamed = replace(plain, cores=tuple(replace(core, name=f"tile{at}") for at, core in enumerate(plain.cores)))
    assert set(tg.analyze(small_step(), renamed, mapping={"default": {"cores": [1]}}).tasks.core) == {"tile1"}


@pytest.mark.parametrize("seed", [154, 194, 318])
def test_an_exported_mapping_gives_back_its_stacks_and_the_cores_of_each_primitive(seed):
    step, accelerator = random_step(seed), random_chip(seed)
    for options in ({"fusion": "off"}, {"objective": "energy"}, {}):
        first = tg.analyze(step, accelerator, **options)
        assert tg.analyze(step, accelerator, mapping=first.mapping).tasks.equals(first.tasks)


def test_more_memory_is_not_lost_to_stacks():
    step = tg.load_workload("resnet18")
    small, large = (
        tg.analyze(step, tg.with_changes("systolic_quad", {"core*.sram.size": size})).summary["latency_cycles"]
        for size in ("1 MiB", "2 MiB")
    )
    assert large <= 1.02 * small


def test_more_cores_are_not_lost_to_a_tiny_step():
    step, quad = shared("corpus/cnn"), shared("third_party/stream/hardware_2026/tpu_like_quad_core.yaml")
    one, eight = (tg.analyze(step, tg.with_changes(quad, {"cores.count": n})).summary["latency_cycles"] for n in (1, 8))
    assert eight <= 1.02 * one
