"""The time limiter."""
