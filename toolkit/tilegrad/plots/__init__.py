"""Figures and pages, drawn from tables. The public ones are methods of a result, or names of `tilegrad`."""
