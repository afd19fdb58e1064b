"""Guards for HTTP clients."""

__all__: list[str] = []
