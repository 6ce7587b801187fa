"""Operators that move or select elements: views, gathers, resizing and scans."""
