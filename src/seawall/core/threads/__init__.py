"""Thread pools, the background loop, and what a call needs to run on another thread."""
