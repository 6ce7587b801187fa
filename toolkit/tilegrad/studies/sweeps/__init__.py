"""What-if studies over a grid of dimensions, precisions, options and hardware fields."""

from tilegrad.studies.sweeps.table import sweep

__all__ = ["sweep"]
