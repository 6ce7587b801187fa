"""Sweep memory size, bandwidth and core count, and count the steps at which more hardware is over 2% slower.

Each design is compared with the fastest smaller one of its sweep. The exit status is 1 if there is such a step.
"""

import argparse
import sys
from itertools import accumulate
from pathlib import Path

from stream_peer import QUAD_2026, STREAM_FILES

import tilegrad as tg

TOLERANCE = 0.02
SWEEPS = {
    "core[0123].sram*.size": [f"{2**power} KiB" for power in (7, 8, 9, 10, 11, 12, 13, 15, 18)],
    "offchip.bandwidth": [f"{rate} GB/s" for rate in (4, 8, 16, 32, 64, 128, 256, 1024)],
    "cores.count": [1, 2, 3, 4, 6, 8],
}
# Workload and accelerator: a path under --files, or a bundled name.
CASES = {
    "resnet18": (Path("workloads/resnet18.onnx"), Path(QUAD_2026)),
    "resnet18_full_training": (Path("workloads/resnet18_full_training.onnx"), Path(QUAD_2026)),
    "gpt2like_training": (Path("workloads/gpt2like_training.onnx"), Path(QUAD_2026)),
    "bundled_gpt2_tiny": ("gpt2_tiny", "systolic_quad"),
    "bundled_resnet18": ("resnet18", "systolic_quad"),
}
# The search was tuned with the cases above in view, and never with these.
UNSEEN_CASES = {
    "mlp": ("mlp", Path(QUAD_2026)),
    "resnet50": ("resnet50", "systolic_quad"),
    "bert_base": ("bert_base", "systolic_quad"),
    "vit_base": ("vit_base", Path(QUAD_2026)),
}


def slowdowns(latencies):
    """For each design, the share by which it is slower than the fastest one so far."""
    return [latency / best - 1 for latency, best in zip(latencies, accumulate(latencies, min), strict=True)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=Path, default=STREAM_FILES)
    parser.add_argument("--case", action="append", choices=CASES, help="all by default")
    parser.add_argument("--unseen", action="store_true", help="other cases, which the search was not tuned on")
    options = parser.parse_args(arguments)
    cases = UNSEEN_CASES if options.unseen else {name: CASES[name] for name in options.case or CASES}

    steps = []
    for name, parts in cases.items():
        workload, hardware = (options.files / part if isinstance(part, Path) else part for part in parts)
        try:
            graph, chip = tg.load_workload(workload), tg.load_accelerator(hardware)
        except tg.TilegradError as error:
            parser.error(str(error))
        for field, values in SWEEPS.items():
            print(f"{name}: {field}", flush=True)
            summaries = [tg.analyze(graph, tg.with_changes(chip, {field: value})).summary for value in values]
            shares = slowdowns([summary["latency_cycles"] for summary in summaries])
            for value, summary, share in zip(values, summaries, shares, strict=True):
                figures = f"{summary['latency_cycles']:>15,} cycles{summary['offchip_bytes']:>15,} B off chip"
                print(f"{value:>12}{figures}" + (f"  {share:.1%} WORSE" if share > TOLERANCE else ""))
            steps += shares[1:]
    worse = sum(share > TOLERANCE for share in steps)
    print(f"{worse} of {len(steps)} steps are more than {TOLERANCE:.0%} worse than a smaller design.")
    print(f"The largest slowdown is {max(steps):.1%}.")
    return int(worse > 0)


if __name__ == "__main__":
    sys.exit(main())
