"""Ready-made health checks. Each of these gives a function for `Health.add`."""

from seawall.health.builtin.databases import redis, sql
from seawall.health.builtin.files import directory, disk
from seawall.health.builtin.network import certificate, http, tcp

__all__ = ["certificate", "directory", "disk", "http", "redis", "sql", "tcp"]
