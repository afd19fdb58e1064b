"""The Redis and Valkey engine, which keeps the state of shared policies and nothing durable."""

from seawall.stores.redis.store import RedisStore

__all__ = ["RedisStore"]
