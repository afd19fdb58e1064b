"""The events of queues and workers."""

__all__: list[str] = []
