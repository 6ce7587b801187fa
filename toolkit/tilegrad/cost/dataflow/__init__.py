"""A product on a MAC array: its unrolling, and its loops over the core's memories."""
