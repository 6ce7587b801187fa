"""A step in another number format."""
