"""`Bulkhead`: limits how many calls run at once."""
