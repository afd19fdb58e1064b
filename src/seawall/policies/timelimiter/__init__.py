"""The time limiter. `policy` runs the calls, and `countdown` enforces each one's deadline."""
