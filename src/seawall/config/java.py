"""Maps common Java exception names to Python exception classes and matchers.

A configuration file that is shared with Java services has lists such as
`retryExceptions: [java.io.IOException]`. `names.py` looks each name up here. Where no single Python
class fits, the result is a *matcher*: a named test of an error, such as "has an HTTP status of
5xx".
"""

import functools
from collections.abc import Callable, Container, Mapping

from seawall.core import classify, errors
from seawall.core.matchers import ExceptionEntry, ExceptionMatcher

_CLIENT = "org.springframework.web.client"
_REACTIVE = "org.springframework.web.reactive.function.client"
_RESILIENCE4J = "io.github.resilience4j"

# Names whose Python counterpart is raised in somewhat different cases.
APPROXIMATE = {"java.lang.IllegalArgumentException": "ValueError"}

_CLASSES: Mapping[str, type[Exception]] = {
    "java.lang.Throwable": Exception,
    "java.lang.Exception": Exception,
    "java.lang.RuntimeException": Exception,
    "java.lang.IllegalArgumentException": ValueError,
    "java.io.FileNotFoundException": FileNotFoundError,
    "java.util.concurrent.TimeoutException": TimeoutError,
    f"{_RESILIENCE4J}.circuitbreaker.CallNotPermittedException": errors.CallNotPermitted,
    f"{_RESILIENCE4J}.ratelimiter.RequestNotPermitted": errors.RequestNotPermitted,
    f"{_RESILIENCE4J}.bulkhead.BulkheadFullException": errors.BulkheadFull,
    f"{_RESILIENCE4J}.retry.MaxRetriesExceeded": errors.MaxRetriesExceeded,
    f"{_RESILIENCE4J}.retry.MaxRetriesExceededException": errors.MaxRetriesExceeded,
}

# The nested classes that Spring and Feign have for single statuses.
_STATUSES = {
    "BadRequest": 400,
    "Unauthorized": 401,
    "Forbidden": 403,
    "NotFound": 404,
    "MethodNotAllowed": 405,
    "NotAcceptable": 406,
    "Conflict": 409,
    "Gone": 410,
    "UnsupportedMediaType": 415,
    "UnprocessableEntity": 422,
    "TooManyRequests": 429,
    "InternalServerError": 500,
    "NotImplemented": 501,
    "BadGateway": 502,
    "ServiceUnavailable": 503,
    "GatewayTimeout": 504,
}


def java_exception(name: str) -> ExceptionEntry | None:
    """The class or matcher for a Java name. A nested class may follow `$` or a dot."""
    name = name.replace("$", ".")
    return _CLASSES.get(name) or _matchers().get(name)


@functools.cache
def _matchers() -> Mapping[str, ExceptionMatcher]:
    """Cached, so that an unchanged exception list compares equal after a reload."""

    def status_in(statuses: Container[int | None]) -> Callable[[BaseException], bool]:
        return lambda error: classify.status_of(error) in statuses

    def any_status(error: BaseException) -> bool:
        return classify.status_of(error) is not None

    def any_failure(error: BaseException) -> bool:
        return any_status(error) or classify.is_network_error(error)

    def socket_timeout(error: BaseException) -> bool:
        return classify.is_network_error(error) and classify.is_timeout(error)

    tests: dict[str, Callable[[BaseException], bool]] = {
        "java.io.IOException": classify.is_io_error,
        "java.io.UncheckedIOException": classify.is_io_error,
        "java.net.ConnectException": lambda error: (
            classify.is_connect_error(error) or isinstance(error, ConnectionError)
        ),
        "java.net.SocketException": lambda error: (
            classify.is_network_error(error) and not classify.is_timeout(error)
        ),
        "java.net.SocketTimeoutException": socket_timeout,
        "java.net.http.HttpTimeoutException": socket_timeout,
        "java.net.UnknownHostException": classify.is_dns_error,
        "javax.net.ssl.SSLException": classify.is_tls_error,
        f"{_CLIENT}.RestClientException": any_failure,
        f"{_CLIENT}.RestClientResponseException": any_status,
        f"{_CLIENT}.HttpStatusCodeException": any_status,
        f"{_CLIENT}.HttpClientErrorException": status_in(range(400, 500)),
        f"{_CLIENT}.HttpServerErrorException": status_in(range(500, 600)),
        f"{_CLIENT}.ResourceAccessException": classify.is_network_error,
        f"{_REACTIVE}.WebClientException": any_failure,
        f"{_REACTIVE}.WebClientResponseException": any_status,
        f"{_REACTIVE}.WebClientRequestException": classify.is_network_error,
        "feign.FeignException": any_failure,
        "feign.FeignException.FeignClientException": status_in(range(400, 500)),
        "feign.FeignException.FeignServerException": status_in(range(500, 600)),
        "feign.RetryableException": classify.is_network_error,
    }
    for nested, status in _STATUSES.items():
        spring = f"{_CLIENT}.Http{'Client' if status < 500 else 'Server'}ErrorException"
        for outer in (spring, f"{_REACTIVE}.WebClientResponseException", "feign.FeignException"):
            tests[f"{outer}.{nested}"] = status_in((status,))
    return {name: ExceptionMatcher(name, test) for name, test in tests.items()}
