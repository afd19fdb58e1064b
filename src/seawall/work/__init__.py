"""The durable queue, its worker, and workflows."""

__all__: list[str] = []
