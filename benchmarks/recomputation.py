"""What a memory budget costs bert_large at batch 8 and length 512, in MACs and in time to choose.

P is the peak without a budget and S the bytes saved for the backward pass. Exits with 1 if a goal is missed.

    python benchmarks/recomputation.py --hardware systolic_quad
"""

import argparse
import multiprocessing
import sys
import time
import warnings

import tilegrad as tg

MOST_ADDED_MACS = {0.5: 0.03, 0.75: 0.20}  # by the share of S taken off P
MOST_TIME_RATIO = 5


def measure(hardware, budget_bytes):
    warnings.simplefilter("ignore", tg.TilegradWarning)  # the step need not fit the accelerator
    step, chip = tg.load_workload("bert_large", dims={"batch": 8, "seq": 512}), tg.load_accelerator(hardware)
    start_s = time.process_time()
    summary = tg.analyze(step, chip, memory_budget=budget_bytes).summary
    return dict(summary), time.process_time() - start_s


def measure_cold(hardware, budget_bytes=None):
    """In a new process, so that no analysis gains from the costs that another has memoised."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, (hardware, budget_bytes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hardware", default="systolic_quad")
    hardware = parser.parse_args().hardware
    plain, plain_s = measure_cold(hardware)
    peak, saved = plain["peak_memory_bytes"], plain["saved_for_backward_bytes"]
    print(f"P = {peak:,} B, S = {saved:,} B; the plain analysis takes {plain_s:.1f} s of CPU", flush=True)
    met = True
    for share, goal in MOST_ADDED_MACS.items():
        lean, lean_s = measure_cold(hardware, int(peak - share * saved))
        macs, cycles = (lean[key] / plain[key] - 1 for key in ("macs", "latency_cycles"))
        print(
            f"P - {share} S: peak {lean['peak_memory_bytes']:,} B, MACs {macs:+.2%} (goal {goal:.0%}), "
            f"cycles {cycles:+.2%}, {lean_s / plain_s:.1f} times the plain analysis (goal {MOST_TIME_RATIO})",
            flush=True,
        )
        met = met and macs <= goal and lean_s <= MOST_TIME_RATIO * plain_s
    return 0 if met else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tg.TilegradError as error:
        sys.exit(str(error))
