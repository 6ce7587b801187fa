"""Operators that users register."""
