"""Chooses among schedules: strategies, mappings that pin them, and recomputation for a budget."""
