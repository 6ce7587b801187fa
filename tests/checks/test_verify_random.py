"""Schedules of random steps on random accelerators compute the right numbers. TILEGRAD_SEEDS sets how many."""

import os
import random

import pytest

import tilegrad as tg
from random_graphs import random_chip, random_step
from tilegrad.graph import Phase


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEGRAD_SEEDS", 40))))
def test_a_random_schedule_is_legal_and_right(seed):
    rng, step = random.Random(f"options {seed}"), random_step(seed)
    if rng.random() < 0.3 and step.gradients:
        forward = [name for node in step.nodes if node.phase is Phase.FORWARD for name in node.outputs]
        step = tg.with_recomputation(step, rng.sample(forward, len(forward) // 2))
    result = tg.analyze(step, random_chip(seed), rng.choice(["auto", "off"]), updates=rng.choice(["auto", "late"]))
    verdict = tg.verify(result, seed=seed)
    assert verdict.ok, verdict.message
    assert not verdict.unproven
    assert tg.audit(result) == []
