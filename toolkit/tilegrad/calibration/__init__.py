"""Fits an accelerator to measured kernels."""
