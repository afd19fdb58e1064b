"""The events of stores and shared policies."""

__all__: list[str] = []
