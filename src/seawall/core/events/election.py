"""The events of leader election."""

__all__: list[str] = []
