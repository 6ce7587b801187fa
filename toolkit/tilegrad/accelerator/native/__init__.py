"""Our own format for accelerators."""
