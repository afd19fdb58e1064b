"""The actuator, the dashboard and middleware for incoming requests."""

__all__: list[str] = []
