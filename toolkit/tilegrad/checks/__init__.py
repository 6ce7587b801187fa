"""Two independent checks of a schedule: `audit` reads its tables, and `verify` runs it."""
