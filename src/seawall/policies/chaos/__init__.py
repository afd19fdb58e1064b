"""`Chaos`: injects errors and latency."""
