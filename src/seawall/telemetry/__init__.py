"""Prometheus and OpenTelemetry."""

__all__: list[str] = []
