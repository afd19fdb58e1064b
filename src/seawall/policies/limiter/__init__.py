"""The rate limiter: the policy, its views for keys and weights, and its local permit store."""
