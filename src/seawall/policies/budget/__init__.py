"""`RetryBudget`: limits extra attempts to a share of all calls."""
