"""The events of health checks and operators' actions."""

__all__: list[str] = []
