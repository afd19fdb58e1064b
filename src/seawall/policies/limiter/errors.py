"""The error for a request that a rate limiter could never grant."""

from seawall.core.errors import ConfigError, PermanentError, RequestNotPermitted


class InvalidRequest(RequestNotPermitted, ConfigError, PermanentError):
    """A call asks for a number of permits that the limiter can never grant.

    It is a rejection, so a breaker does not count it. It is permanent, so it is not retried.
    """
