"""Leader election."""

__all__: list[str] = []
