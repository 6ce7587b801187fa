"""Clean-ups of an exported graph that leave its values as they are."""
