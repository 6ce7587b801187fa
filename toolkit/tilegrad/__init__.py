"""What a training step costs on an accelerator, and whether it still computes the right numbers."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from tilegrad.errors import TilegradError, TilegradWarning

if TYPE_CHECKING:
    from tilegrad.accelerator import Accelerator, load_accelerator
    from tilegrad.accelerator.edit import accelerator_fields, with_changes
    from tilegrad.accelerator.writing import save_accelerator
    from tilegrad.analysis import analyze, load_workload, schedule, tile
    from tilegrad.analysis.audit import audit
    from tilegrad.analysis.batch_size import largest_batch
    from tilegrad.analysis.calibration import calibrate, kernel_residuals
    from tilegrad.analysis.comparison import compare
    from tilegrad.analysis.exports import save_table
    from tilegrad.analysis.mapping import save_mapping
    from tilegrad.analysis.numerics import gradient_exponents, precision_errors
    from tilegrad.analysis.planners import compare_planners
    from tilegrad.analysis.result import Result
    from tilegrad.analysis.scratch import scratch_table
    from tilegrad.analysis.storage import load_result
    from tilegrad.analysis.tradeoffs import budget_curve
    from tilegrad.analysis.verification import verify
    from tilegrad.backend import LossScale, Trainer, run
    from tilegrad.graph import Graph
    from tilegrad.memory.packing import pack
    from tilegrad.ops.custom import register_operator
    from tilegrad.parser import save_onnx
    from tilegrad.plots.images import save_figure
    from tilegrad.plots.loss_scale import loss_scale_plot
    from tilegrad.plots.studies import heatmap_plot, pareto_front, pareto_plot
    from tilegrad.plots.tradeoffs import budget_plot, peak_plot
    from tilegrad.sweeps import sweep
    from tilegrad.training import LAMB, SGD, Adam, AdamW, add_lora, evaluation_graph, make_training, with_recomputation
    from tilegrad.training.precision import with_precision
    from tilegrad.widgets import Explorer

    __version__: str

# Names load on first use, so that `tilegrad --help` waits for neither onnx nor pandas.
_HOMES = {
    "Accelerator": "accelerator",
    "Adam": "training",
    "AdamW": "training",
    "Explorer": "widgets",
    "Graph": "graph",
    "LAMB": "training",
    "LossScale": "backend",
    "Result": "analysis.result",
    "SGD": "training",
    "Trainer": "backend",
    "accelerator_fields": "accelerator.edit",
    "add_lora": "training",
    "analyze": "analysis",
    "audit": "analysis.audit",
    "budget_curve": "analysis.tradeoffs",
    "budget_plot": "plots.tradeoffs",
    "calibrate": "analysis.calibration",
    "compare": "analysis.comparison",
    "compare_planners": "analysis.planners",
    "evaluation_graph": "training",
    "gradient_exponents": "analysis.numerics",
    "heatmap_plot": "plots.studies",
    "kernel_residuals": "analysis.calibration",
    "largest_batch": "analysis.batch_size",
    "load_accelerator": "accelerator",
    "load_result": "analysis.storage",
    "load_workload": "analysis",
    "loss_scale_plot": "plots.loss_scale",
    "make_training": "training",
    "pack": "memory.packing",
    "pareto_front": "plots.studies",
    "pareto_plot": "plots.studies",
    "peak_plot": "plots.tradeoffs",
    "precision_errors": "analysis.numerics",
    "register_operator": "ops.custom",
    "run": "backend",
    "save_accelerator": "accelerator.writing",
    "save_figure": "plots.images",
    "save_mapping": "analysis.mapping",
    "save_onnx": "parser",
    "save_table": "analysis.exports",
    "schedule": "analysis",
    "scratch_table": "analysis.scratch",
    "sweep": "sweeps",
    "tile": "analysis",
    "verify": "analysis.verification",
    "with_changes": "accelerator.edit",
    "with_precision": "training.precision",
    "with_recomputation": "training",
}

__all__ = [
    "LAMB",
    "SGD",
    "Accelerator",
    "Adam",
    "AdamW",
    "Explorer",
    "Graph",
    "LossScale",
    "Result",
    "TilegradError",
    "TilegradWarning",
    "Trainer",
    "accelerator_fields",
    "add_lora",
    "analyze",
    "audit",
    "budget_curve",
    "budget_plot",
    "calibrate",
    "compare",
    "compare_planners",
    "evaluation_graph",
    "gradient_exponents",
    "heatmap_plot",
    "kernel_residuals",
    "largest_batch",
    "load_accelerator",
    "load_result",
    "load_workload",
    "loss_scale_plot",
    "make_training",
    "pack",
    "pareto_front",
    "pareto_plot",
    "peak_plot",
    "precision_errors",
    "register_operator",
    "run",
    "save_accelerator",
    "save_figure",
    "save_mapping",
    "save_onnx",
    "save_table",
    "schedule",
    "scratch_table",
    "sweep",
    "tile",
    "verify",
    "with_changes",
    "with_precision",
    "with_recomputation",
]


def __dir__() -> list[str]:
    return sorted(__all__)


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("tilegrad")
        if name not in _HOMES:
            raise AttributeError(f"module 'tilegrad' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"tilegrad.{_HOMES[name]}"), name)
        return globals()[name]
