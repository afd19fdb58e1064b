"""`ThreadPoolBulkhead`: runs calls on a bounded pool of threads."""
