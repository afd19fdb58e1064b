"""The last good result, as the answer to a call that fails."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple, Unpack

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, DurationLike, nanos
from seawall.core.errors import PermanentError, Rejected
from seawall.core.events.overload import LastGoodMissed, LastGoodServed
from seawall.core.guard import Guard, awaiting_adapter, chain
from seawall.core.http_errors import status_of
from seawall.core.log import log
from seawall.core.matching import ExceptionEntry, ExceptionList, matches
from seawall.core.policy import Policy, PolicySettings
from seawall.core.settings import Duration, Exceptions, Flag, Function, Whole, setting
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, invoke, name_of
from seawall.policies.keywords import PolicyKeywords
from seawall.policies.repeating import Repeatable


@dataclass(frozen=True, kw_only=True, slots=True)
class LastGoodSettings(PolicySettings):
    max_age: float = setting(300.0, Duration(1), "An older result is never served.")
    max_entries: int = setting(
        1000, Whole(1), "How many results are kept. The oldest makes room for a new one."
    )
    key: Callable[[Args, Kwargs], object] | None = setting(
        None,
        Function("args", "kwargs"),
        "Gives what tells one call from another, in place of all of its arguments.",
    )
    serve_on_exceptions: tuple[ExceptionEntry, ...] = setting(
        (), Exceptions(), "The errors to answer, besides refusals. With none, all but HTTP 4xx."
    )
    ignore_exceptions: tuple[ExceptionEntry, ...] = setting(
        (), Exceptions(), "Errors that are the real answer: they are raised, and end the result."
    )
    result_predicate: Callable[[Any], object] | None = setting(
        None, Function("result"), "Results that it accepts count as failures, and are not kept."
    )
    copy_results: bool = setting(
        True, Flag(), "Keep and serve deep copies, so that no caller sees another's changes."
    )


class LastGoodKeywords(PolicyKeywords, total=False):
    max_age: DurationLike
    max_entries: int
    key: Callable[[Args, Kwargs], object] | None
    serve_on_exceptions: ExceptionList
    ignore_exceptions: ExceptionList
    result_predicate: Callable[[Any], object] | None
    copy_results: bool


@dataclass(frozen=True, slots=True)
class LastGoodMetrics:
    """`unkept_results` had arguments that make no key, or could not be copied."""

    entries: int
    served_calls: int
    missed_calls: int
    unkept_results: int


class _Entry(NamedTuple):
    # When its call started: the result is known to be no older than that.
    as_of: int
    result: Any


# In place of a result that an ignored error ended. It keeps a slower, older call from storing one.
_ENDED = object()
_NO_KEY = object()
_SCALARS = {str, int, float, bool, bytes, type(None)}
# The statuses that answer a request, as "forbidden" does, rather than put it off.
_VERDICTS = frozenset(range(400, 500)) - {408, 425, 429}
# `call_async` wraps a function that only returns an awaitable, anew for each call.
_ADAPTER_CODE = awaiting_adapter(print).__code__


class LastGood(Policy[LastGoodSettings]):
    """Answers a failed call with the last result of the same function for the same arguments.

    It is not a cache: every call is made. With no result younger than `max_age`, the error passes.
    """

    __slots__ = ("_entries", "_missed", "_served", "_unkept")

    kind = "last_good"
    settings_type = LastGoodSettings

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[LastGoodKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._served = self._missed = self._unkept = 0

    @property
    def metrics(self) -> LastGoodMetrics:
        """The results that are kept, and the failures that found one or did not."""
        with self._lock:
            self._trim()
            return LastGoodMetrics(len(self._entries), self._served, self._missed, self._unkept)

    def clear(self) -> None:
        """Forget every result."""
        with self._lock:
            self._entries.clear()

    def _accept(self, fn: Fn, shape: Shape) -> None:
        if shape not in (Shape.PLAIN, Shape.COROUTINE):
            raise TypeError(
                f"{self._title} cannot keep the items of the {shape.value} {name_of(fn)}. "
                "Guard a function that returns them as a list."
            )

    def _link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape) or invoke

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            self._accept(fn, shape)
            key, started = self._key_of(fn, args, kwargs), self.clock.now()
            try:
                result = inner(fn, args, kwargs)
            except Exception as error:
                if (entry := self._after_error(key, started, error)) is None:
                    raise
                return entry.result
            return self._after_result(key, started, result)

        async def async_link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            key, started = self._key_of(fn, args, kwargs), self.clock.now()
            try:
                result = await inner(fn, args, kwargs)
            except Exception as error:
                if (entry := self._after_error(key, started, error)) is None:
                    raise
                return entry.result
            return self._after_result(key, started, result)

        return async_link if shape is Shape.COROUTINE else link

    def _key_of(self, fn: Fn, args: Args, kwargs: Kwargs) -> Hashable:
        """Taken before the call, which may change its arguments."""
        if getattr(fn, "__code__", None) is _ADAPTER_CODE:
            fn = fn.__wrapped__  # type: ignore[attr-defined]
        if isinstance(fn, Repeatable):  # It stands for one call, which no other will match.
            return _NO_KEY
        choose = self._settings.key
        chosen = None if choose is None else choose(args, kwargs)
        try:
            key = (fn, _arguments(fn, args, kwargs) if choose is None else _frozen(chosen))
            hash(key)
        except Exception:  # Whatever hashing an argument, or looking behind a proxy, raises.
            return _NO_KEY
        return key

    def _after_result(self, key: Hashable, started: int, result: Any) -> Any:
        settings = self._settings
        if settings.result_predicate is not None and settings.result_predicate(result):
            entry = self._stand_in(key, None)
            return result if entry is None else entry.result
        if key is _NO_KEY:
            self._not_kept("the call and its arguments make no hashable key")
            return result
        try:
            kept = self._copy(result)
        except Exception:  # Whatever an object's own `__deepcopy__` or `__reduce__` raises.
            self._not_kept(f"a {type(result).__name__} cannot be copied")
            kept = _ENDED
        self._keep(key, _Entry(started, kept))
        return result

    def _after_error(self, key: Hashable, started: int, error: Exception) -> _Entry | None:
        settings = self._settings
        listed = settings.serve_on_exceptions
        if (
            isinstance(error, PermanentError)
            or matches(error, settings.ignore_exceptions)
            or (status_of(error) in _VERDICTS and not matches(error, listed))
        ):
            if key in self._entries:
                self._keep(key, _Entry(started, _ENDED))
            return None
        if listed and not isinstance(error, Rejected) and not matches(error, listed):
            return None
        return self._stand_in(key, error)

    def _stand_in(self, key: Hashable, error: Exception | None) -> _Entry | None:
        with self._lock:
            entry, now = self._entries.get(key, _Entry(0, _ENDED)), self.clock.now()
            age = now - entry.as_of
            usable = entry.result is not _ENDED and age <= nanos(self._settings.max_age)
            self._served += usable
            self._missed += not usable
        if not usable:
            self._emit(LastGoodMissed, error)
            return None
        self._emit(LastGoodServed, age / SECOND, error)
        return _Entry(entry.as_of, self._copy(entry.result))

    def _copy(self, result: Any) -> Any:
        return copy.deepcopy(result) if self._settings.copy_results else result

    def _keep(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            if self._entries.get(key, entry).as_of <= entry.as_of:
                self._entries[key] = entry
                self._entries.move_to_end(key)
            self._trim()

    def _trim(self) -> None:
        entries, settings = self._entries, self._settings
        oldest = self.clock.now() - nanos(settings.max_age)
        while entries and (
            len(entries) > settings.max_entries or next(iter(entries.values())).as_of < oldest
        ):
            entries.popitem(last=False)

    def _not_kept(self, reason: str) -> None:
        with self._lock:
            self._unkept += 1
            is_first = self._unkept == 1
        if is_first:
            log.warning("%s cannot keep a result: %s", self._title, reason)

    def _settings_changed(self, before: LastGoodSettings) -> None:
        # What was kept under other rules could answer the wrong call, or be shared with a caller.
        settings = self._settings
        if (before.key, before.copy_results) != (settings.key, settings.copy_results):
            self._entries.clear()
        self._trim()


def _arguments(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
    named, first = dict(sorted(kwargs.items())), type(args[0] if args else None)
    member = getattr(first, getattr(fn, "__name__", ""), None)
    # A method's object is often a client, whose attributes change just when its calls fail.
    if args and member and name_of(member) == name_of(fn) and issubclass(first, Hashable):
        return first, args[0], _frozen((args[1:], named))
    return _frozen((args, named))


def _frozen(value: Any, is_attribute: bool = False) -> Any:
    """A snapshot that can be hashed. It has the types too, because `1 == 1.0 == True`."""
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind is set or kind is frozenset:
        return kind, frozenset(_frozen(each, is_attribute) for each in value)
    if hasattr(kind, "_get_current_object"):  # Flask's `current_user` is one object for everybody.
        return _frozen(value._get_current_object(), is_attribute)
    if (parts := _parts(value)) is not None:
        return kind, tuple(_frozen(each, is_attribute) for each in parts)
    if is_attribute:
        return kind, id(value) if kind.__hash__ is None else value
    # One that equals only itself may have been filled in anew, with another user's account.
    public = _public_attributes(value) if _by_identity(kind) else None
    return kind, value, _frozen(public, is_attribute=True)


def _parts(value: Any) -> Iterable[Any] | None:
    """The contents of a value that is nothing more than them."""
    kind = type(value)
    if kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return tuple(value)
    if kind is dict:
        return tuple(value.items())
    if hasattr(kind, "__pydantic_fields__"):
        return tuple(value.__getstate__().values())
    if is_dataclass(kind) and not _by_identity(kind):
        return [getattr(value, each.name, None) for each in fields(kind)]
    return None


def _by_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def _public_attributes(value: object) -> dict[str, Any]:
    state: Any = None if callable(value) else object.__getstate__(value)
    tables = state if isinstance(state, tuple) else (state,)  # With slots, there are two.
    return {name: it for each in tables for name, it in dict(each or {}).items() if name[:1] != "_"}
