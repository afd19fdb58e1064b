"""`LastGood`: answers a failed call with an earlier result."""
