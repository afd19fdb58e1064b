"""`register_error`, with which an application tells seawall what its own errors mean.

The rules are kept in `REGISTERED`. `resolve.py` reads them whenever it classifies an error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from seawall.core.classify.classification import CONTROL_FLOW, NEITHER, Classification, for_status
from seawall.core.errors import ConfigError

E = TypeVar("E", bound=BaseException)


@dataclass(frozen=True, slots=True)
class Registration:
    """The arguments of one call of `register_error`. Calling it applies them to an error."""

    transient: object
    definite: object
    no_effect: object
    control_flow: bool
    status: Callable[[Any], int | None] | None
    retry_after: Callable[[Any], object] | None

    def __call__(self, error: BaseException) -> Classification:
        if self.control_flow:
            return CONTROL_FLOW
        meaning = (self.status and for_status(self.status(error), remote=True)) or NEITHER
        transient, definite, no_effect = (
            bool(answer(error)) if callable(answer) else answer
            for answer in (self.transient, self.definite, self.no_effect)
        )
        if transient is None:
            transient = meaning.transient and not definite
        if definite is None:
            definite = meaning.definite
        definite = definite and not transient
        if no_effect is None:
            no_effect = meaning.no_effect and definite
        return meaning._replace(
            transient=bool(transient), definite=bool(definite), no_effect=bool(no_effect)
        )


class Registrations:
    """The application's rules, by error class."""

    def __init__(self) -> None:
        self.by_class: WeakKeyDictionary[type, Registration] = WeakKeyDictionary()
        #: Replaced after each change, so that a lookup which is cached under it is never stale.
        self.version = object()

    def add(self, error_class: type, registration: Registration) -> None:
        self.by_class[error_class] = registration
        self.version = object()

    def remove(self, error_class: type, registration: Registration) -> None:
        """Remove `registration`, unless a later one has replaced it."""
        if self.by_class.get(error_class) is registration:
            del self.by_class[error_class]
            self.version = object()


REGISTERED = Registrations()


def register_error(
    error_class: type[E],
    /,
    *,
    transient: bool | Callable[[E], object] | None = None,
    definite: bool | Callable[[E], object] | None = None,
    no_effect: bool | Callable[[E], object] | None = None,
    control_flow: bool = False,
    status: Callable[[E], int | None] | None = None,
    retry_after: Callable[[E], object] | None = None,
) -> Callable[[], None]:
    """Tell every policy, job and step in this process what an error class means.

    The rule covers subclasses, and replaces what seawall knew about the class. Each of the first
    three answers is a bool, or a function of the error.

    - `transient`: the same call may succeed later.
    - `definite`: the dependency works and has refused the request.
    - `no_effect`: the call certainly changed nothing.
    - `control_flow`: a framework raises it for control flow, as Celery does with `Retry`.
    - `status`: returns the HTTP status of a remote service, which gives the other answers.
    - `retry_after`: returns the wait that the error asks for: seconds, a `timedelta` or `None`.

    Returns a function that removes the rule.
    """
    if not (isinstance(error_class, type) and issubclass(error_class, BaseException)):
        raise ConfigError(
            f"register_error takes an error class, not a {type(error_class).__name__}"
        )
    answers = {"transient": transient, "definite": definite, "no_effect": no_effect}
    for name, answer in answers.items():
        if not (answer is None or isinstance(answer, bool) or callable(answer)):
            raise ConfigError(f"register_error: {name} must be a bool or a function of the error")
    for name, function in {"status": status, "retry_after": retry_after}.items():
        if not (function is None or callable(function)):
            raise ConfigError(f"register_error: {name} must be a function of the error")
    if transient is True and (definite is True or control_flow):
        raise ConfigError("register_error: a transient error is not definite, nor control flow")
    registration = Registration(transient, definite, no_effect, control_flow, status, retry_after)
    REGISTERED.add(error_class, registration)
    return partial(REGISTERED.remove, error_class, registration)
