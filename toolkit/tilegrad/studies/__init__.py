"""Many answers: whatever analyses more than once, or compares."""
