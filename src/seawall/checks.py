"""Built-in health checks. Each function here returns a check to pass to `Health.add`."""

from seawall.health.builtin.components import backlog, breakers, limiters, schedules, store
from seawall.health.builtin.databases import redis, sql
from seawall.health.builtin.files import directory, disk
from seawall.health.builtin.network import certificate, http, tcp
from seawall.health.builtin.workers import workers

__all__ = [
    "backlog",
    "breakers",
    "certificate",
    "directory",
    "disk",
    "http",
    "limiters",
    "redis",
    "schedules",
    "sql",
    "store",
    "tcp",
    "workers",
]
