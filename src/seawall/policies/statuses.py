"""What the error of an HTTP client or an SDK says, whichever library it is from."""


def status_in(error: BaseException) -> int | None:
    """The HTTP status that `error` carries, itself or on its `response`."""
    holders = error, getattr(error, "response", None)
    found = (getattr(each, name, None) for each in holders for name in ("status_code", "status"))
    return next((status for status in found if isinstance(status, int)), None)


def is_timeout(error: BaseException) -> bool:
    """Those of httpx, requests, redis and botocore are no `TimeoutError`, except in name."""
    return any("Timeout" in each.__name__ for each in type(error).__mro__)
