"""Queues as a user's code sees them, and how a worker runs their jobs."""
