"""The adaptive bulkhead."""
