"""The adaptive bulkhead. `rounds` measures latency, and `controller` turns it into a limit."""
