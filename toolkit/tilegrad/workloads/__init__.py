"""What to run, by name or path: bundled models, recipes and files."""

from tilegrad.workloads.loading import bundled_workloads, load_workload

__all__ = ["bundled_workloads", "load_workload"]
