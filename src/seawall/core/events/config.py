"""The events of configuration."""

__all__: list[str] = []
