"""`Classification`: the facts about one error, such as whether a retry can help.

The `*_rules.py` files map each library's error classes to the constants in this file, and
`resolve.py` applies those rules. A *rule* is a `Classification`, or a function of the error that
returns one. If an error only wraps another error, its rule returns a `Wrapper`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias


class Classification(NamedTuple):
    """The facts about one error. The defaults say that nothing is known."""

    #: The same call may succeed later.
    transient: bool = False
    #: The dependency works and has refused the request. Never true together with `transient`.
    definite: bool = False
    #: The call certainly changed nothing.
    no_effect: bool = False
    #: The request may have arrived, and its reply did not.
    lost_reply: bool = False
    #: A connection failed or timed out.
    network: bool = False
    #: It failed before a connection was ready.
    connecting: bool = False
    timeout: bool = False
    #: The other side says that it has too much to do.
    throttled: bool = False
    #: The client would not send the request, which says nothing about the server.
    malformed: bool = False
    #: One of seawall's policies rejected the call.
    rejection: bool = False
    #: A `PermanentError`.
    permanent: bool = False
    #: A framework raised it for control flow, not to report a failure.
    control_flow: bool = False
    #: The HTTP status, if there is one.
    status: int | None = None


class Wrapper(NamedTuple):
    """A rule's answer for an error that wraps `inner`: classify `inner` instead.

    If `inner` is missing or unknown, the classification is `otherwise`.
    """

    inner: object
    otherwise: Classification


#: A function may return `None`, for an error that it does not know.
Rule: TypeAlias = Classification | Callable[[Any], Classification | Wrapper | None]
#: Rules by top-level package and class name, as in "httpx.ReadTimeout". They cover subclasses.
Rules: TypeAlias = Mapping[str, Rule]

#: Known to be neither transient nor definite. An unknown error defers to its cause; this does not.
NEITHER = Classification()
TRANSIENT = Classification(transient=True)
DEFINITE = Classification(definite=True)
THROTTLED = Classification(transient=True, throttled=True)
MALFORMED = Classification(malformed=True)
CONTROL_FLOW = Classification(definite=True, control_flow=True)
#: A limit on the whole call passed. No connection is known to have failed.
TIMED_OUT = Classification(transient=True, timeout=True, lost_reply=True)
CONNECT_FAILED = Classification(transient=True, network=True, connecting=True, no_effect=True)
CONNECT_TIMED_OUT = CONNECT_FAILED._replace(timeout=True)
CONNECTION_LOST = Classification(transient=True, network=True, lost_reply=True)
READ_TIMED_OUT = CONNECTION_LOST._replace(timeout=True)


def for_status(status: object, *, remote: bool) -> Classification | None:
    """The meaning of an HTTP status, or `None` if `status` is not one.

    Only a `remote` service's 4xx proves that nothing happened. The application's own 404 can
    follow any amount of work.
    """
    if not isinstance(status, int) or not 100 <= status <= 599:
        return None
    if status in (408, 425, 429) or status >= 500:
        return Classification(
            transient=True,
            throttled=status in (429, 503, 529),
            timeout=status in (408, 504),
            lost_reply=status in (502, 504),
            status=int(status),
        )
    # A 409 can mean that an earlier attempt with the same idempotency key is still running.
    definite = status >= 400 and status != 409
    return Classification(definite=definite, no_effect=definite and remote, status=int(status))


def combined(leaves: Sequence[Classification]) -> Classification:
    """The meaning of a group, from those of its `leaves`.

    One leaf is enough for a fact that calls for caution. The other facts need every leaf.
    """
    statuses = {each.status for each in leaves}
    return Classification(
        transient=all(each.transient for each in leaves),
        definite=all(each.definite for each in leaves),
        no_effect=all(each.no_effect for each in leaves),
        network=all(each.network for each in leaves),
        connecting=all(each.connecting for each in leaves),
        malformed=all(each.malformed for each in leaves),
        rejection=all(each.rejection for each in leaves),
        lost_reply=any(each.lost_reply for each in leaves),
        timeout=any(each.timeout for each in leaves),
        throttled=any(each.throttled for each in leaves),
        permanent=any(each.permanent for each in leaves),
        control_flow=any(each.control_flow for each in leaves),
        status=statuses.pop() if len(statuses) == 1 else None,
    )


def wraps(find_inner: Callable[[Any], object], otherwise: Classification = NEITHER) -> Rule:
    """The rule for a wrapper whose inner error is `find_inner(error)`."""
    return lambda error: Wrapper(find_inner(error), otherwise)


def cause(error: BaseException) -> object:
    """Find the inner error of a library that uses `raise ... from`. For `wraps`."""
    return error.__cause__


def context(error: BaseException) -> object:
    """Find the inner error of a library that raises inside `except`, with no `from`."""
    return error.__context__


def argument(error: BaseException) -> object:
    """Find the inner error of a library that passes it to the constructor."""
    return next((each for each in error.args if isinstance(each, BaseException)), None)
