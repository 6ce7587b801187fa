"""How far each planner's arena is above the most bytes live at once, and how long packing takes.

python benchmarks/packing.py problems FOLDER   # CSV files with the columns lower, upper and size
python benchmarks/packing.py workloads [NAME ...]
python benchmarks/packing.py scaling

Exits with status 1 if a goal is missed.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import tilegrad as tg
from tilegrad.memory.baselines import BASELINES
from tilegrad.memory.problem import in_sections
from tilegrad.workloads import bundled_workloads


def measure(lower, upper, size, **options):
    """The percentage above the bound, and the seconds of CPU."""
    began = time.process_time()
    offsets = tg.pack(lower, upper, size, **options)
    cpu_s = time.process_time() - began
    return 100 * ((offsets + size).max() / in_sections(lower, upper, size).max_live - 1), cpu_s


def problems(arguments):
    rows = []
    for path in sorted(arguments.folder.glob("*.csv")):
        buffers = pd.read_csv(path)[["lower", "upper", "size"]].to_numpy().T
        row = {"problem": path.name, "buffers": buffers.shape[1]}
        row |= {planner: measure(*buffers, planner=planner)[0] for planner in BASELINES}
        for effort in ("quick", "thorough"):
            row[effort], row[f"{effort}_s"] = measure(*buffers, effort=effort)
        rows.append(row)
    if not rows:
        sys.exit(f"{arguments.folder} holds no CSV file.")
    table = pd.DataFrame(rows)
    return table, table.thorough.mean() <= 5 and table.thorough.max() <= 10


def analyses(workload):
    step = tg.load_workload(workload)
    plain = tg.analyze(step, "edge_npu")
    yield "edge_npu", plain
    yield "edge_npu, late updates, no fusion", tg.analyze(step, "edge_npu", fusion="off", updates="late")
    half = tg.with_precision(tg.load_workload(workload, dims={"batch": 32}), "fp16")
    roomy = tg.analyze(half, "systolic_quad")
    yield "systolic_quad, FP16, batch 32", roomy
    budget = roomy.summary["peak_memory_bytes"] - roomy.summary["saved_for_backward_bytes"] // 3
    try:
        yield "the same, with a budget", tg.analyze(half, "systolic_quad", memory_budget=budget)
    except tg.TilegradError as error:
        print(f"{workload}, with a budget: {error}", file=sys.stderr)


def workloads(arguments):
    warnings.simplefilter("ignore", tg.TilegradWarning)  # the largest models do not fit these chips
    rows = []
    for workload in arguments.names or bundled_workloads():
        for case, result in analyses(workload):
            planners = tg.compare_planners(result).set_index("planner")
            planned = 100 * (result.summary["peak_memory_bytes"] / planners.max_live_bytes.iloc[0] - 1)
            rows.append(
                {"workload": workload, "case": case, **100 * planners.excess[list(BASELINES)], "quick": planned}
            )
    table = pd.DataFrame(rows)
    return table, table.quick.max() <= 2


def scaling(_):
    """Lifetimes that nest like saved activations among short-lived ones, and long ones that cross at random."""
    random, rows = np.random.default_rng(0), []
    for count in (10_000, 100_000):
        lower, saved = random.integers(0, count, count), np.arange(count) < count // 2
        nested = np.where(saved, 2 * count - lower, 2 * lower + random.integers(1, 8, count))
        crossing = lower + random.integers(1, count // 4, count)
        for shape, lifetimes in {
            "nested": (np.where(saved, lower, 2 * lower), nested),
            "crossing": (lower, crossing),
        }.items():
            excess, cpu_s = measure(*lifetimes, random.integers(1, 1 << 20, count))
            rows.append({"lifetimes": shape, "buffers": count, "quick": excess, "quick_s": cpu_s})
    table = pd.DataFrame(rows)
    seconds = table.groupby("lifetimes").quick_s
    return table, (seconds.last() <= 12 * seconds.first()).all()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (problems, workloads, scaling)}
    for run, command in parsers.items():
        command.set_defaults(run=run)
    parsers[problems].add_argument("folder", type=Path)
    parsers[workloads].add_argument("names", nargs="*")
    arguments = parser.parse_args()
    table, met = arguments.run(arguments)
    print("Per cent above the most bytes live at once; columns ending in _s are seconds of CPU.")
    print(table.round(2).to_string(index=False))
    print(table.select_dtypes(float).agg(["mean", "max"]).round(2).to_string())
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
