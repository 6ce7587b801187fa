"""Steps and chips at the edge of what the tables can count."""

import pytest

import tilegrad as tg
from capped import capped
from chips import chip


def latency_cycles(workload, dims, accelerator):
    return tg.analyze(tg.load_workload(workload, dims), accelerator).summary["latency_cycles"]


@pytest.mark.parametrize(
    ("workload", "dims", "accelerator", "counted"),
    [
        ("mlp", None, chip(bandwidth=1e-18), "cycles"),
        # Its compulsory traffic is within the limit, and what it reads again is not.
        ("mlp", None, chip(sram_bytes=2048, bandwidth=2e-12), "cycles"),
        ("gpt2_tiny", {"batch": 2**40}, chip(array=(1024, 1024)), "MACs"),
    ],
)
def test_a_step_that_outgrows_the_tables_is_refused(workload, dims, accelerator, counted):
    with pytest.raises(tg.TilegradError, match=rf"at least \S+ {counted}; the limit is 4.61e\+18"):
        capped(latency_cycles, workload, dims, accelerator)


def test_a_thousand_cores_are_no_slower_than_one():
    assert capped(latency_cycles, "mlp", None, chip(1024), seconds=20) <= latency_cycles("mlp", None, chip(1))
