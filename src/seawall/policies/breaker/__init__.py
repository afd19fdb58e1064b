"""The circuit breaker: the policy, its backend, its state machine and its sliding windows."""
