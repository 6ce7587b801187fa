import pytest

import tilegrad as tg
from chips import chip
from tilegrad.studies import batch_size

pytestmark = pytest.mark.filterwarnings("error")


def peak(batch, hardware, **options):
    return tg.analyze(tg.load_workload("mlp", {"batch": batch}), hardware, **options).summary["peak_memory_bytes"]


@pytest.mark.parametrize("options", [{}, {"fusion": "off", "updates": "late"}])
def test_the_answer_fits_and_one_more_does_not(options, monkeypatch):
    calls = []
    search = batch_size._search
    monkeypatch.setattr(batch_size, "_search", lambda f, *rest: search(lambda n: calls.append(n) or f(n), *rest))
    hardware = chip(offchip_bytes=16 << 20)
    batch = tg.largest_batch("mlp", hardware, **options)
    assert peak(batch, hardware, **options) <= 16 << 20
    with pytest.warns(tg.TilegradWarning, match="does not fit"):
        assert peak(batch + 1, hardware, **options) > 16 << 20
    assert len(calls) < batch.bit_length()  # fewer than bisection of a known range


@pytest.mark.parametrize(
    ("curve", "most_calls"),
    [
        (lambda n: 1000 + 7 * n, 5),
        (lambda n: n * n, 20),
        (lambda n: max(90_000, 30 * n), 12),
        (lambda n: 4096 * (n // 100 + 1), 25),
        (lambda n: n if n <= 777 else None, 20),
    ],
)
def test_the_search_agrees_with_counting(curve, most_calls):
    calls = []
    expected = next(n for n in range(1, 10**6) if (curve(n + 1) or 10**9) > 100_000)
    assert batch_size._search(lambda n: calls.append(n) or curve(n), curve(1), 100_000) == expected
    assert len(set(calls)) == len(calls) <= most_calls


def test_a_budget_is_a_limit_too():
    batch = tg.largest_batch(tg.load_workload("mlp"), chip(), memory_budget=8 << 20)
    assert peak(batch, chip(), memory_budget=8 << 20) <= 8 << 20
    with pytest.raises(tg.TilegradError, match="cannot be brought within"):
        peak(batch + 1, chip(), memory_budget=8 << 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit": "1 KiB"}, r"Not even batch=1 .* more than the limit of 1,024 B"),
        ({"dim": "bach"}, "bach.*batch"),
        ({"limit": -1}, "limit=-1 is not a size"),
        ({"fuson": "off"}, "no option 'fuson'.*fusion"),
        ({"dims": {"batch": 2}}, "other than 'batch'"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(tg.TilegradError, match=message):
        tg.largest_batch("mlp", chip(), **arguments)
