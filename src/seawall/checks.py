"""Ready-made health checks."""
