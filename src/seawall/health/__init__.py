"""Health checks and their aggregation."""

__all__: list[str] = []
