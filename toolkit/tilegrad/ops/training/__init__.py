"""Losses, optimizers and loss scaling."""
