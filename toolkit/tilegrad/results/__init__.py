"""A result as plain data, and what is read from its tables alone."""
