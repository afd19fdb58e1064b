"""Reading Resilience4j configuration, and the registry of policies built from it."""

__all__: list[str] = []
