"""The answer: `analyze`, the result that it gives, and that result's explanation."""

from tilegrad.analysis.pipeline import analyze, schedule, tile

__all__ = ["analyze", "schedule", "tile"]
