"""The events of workflows."""

__all__: list[str] = []
