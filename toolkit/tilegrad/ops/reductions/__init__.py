"""Reductions, and what is built on them: pooling, softmax and the normalisations."""
