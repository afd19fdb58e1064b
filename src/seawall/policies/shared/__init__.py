"""The limiter, breaker and bulkhead as they work with a store."""
