"""The refusal of a request that a rate limiter could never grant."""

from seawall.core.errors import ConfigError, PermanentError, RequestNotPermitted


class InvalidRequest(RequestNotPermitted, ConfigError, PermanentError):
    """A call asks for a number of permits that no wait would bring.

    As a refusal, it is not held against the dependency. As a permanent error, it is not retried.
    """
