"""`LastGood`: returns an earlier result when a call fails.

Users apply it to reads for which stale data is better than an error, such as exchange rates.
Results are kept in this process's memory, under a key that `keys.py` builds from the call.

`intercept` runs around each call. It is a generator, in which `yield call` makes the call, so that
one method serves both threads and asyncio (`core/interceptor.py`).

See `core/shapes.py` for `Shape`.
"""

import copy
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple, Unpack

from seawall.core import classify
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, nanos
from seawall.core.guard import awaiting_adapter
from seawall.core.interceptor import Call, Interceptor
from seawall.core.log import log
from seawall.core.matchers import TRANSIENT, ExceptionMatcher, matches, matches_all
from seawall.core.policy import Policy
from seawall.core.results import ResultKind, kind_of
from seawall.core.shapes import Args, Fn, Kwargs, Shape, name_of
from seawall.core.waits import Steps
from seawall.policies.last_good import keys
from seawall.policies.last_good.events import LastGoodMissed, LastGoodServed
from seawall.policies.last_good.settings import LastGoodKeywords, LastGoodMetrics, LastGoodSettings
from seawall.policies.repeatable import Repeatable


class _CachedResult(NamedTuple):
    """A stored result."""

    # When its call started: the result is known to be no older than that.
    as_of: int
    result: Any


_NO_KEY = object()
_REJECTION = ExceptionMatcher("a refusal", classify.is_rejection)
# `call_async` wraps a function that only returns an awaitable, anew for each call.
_ADAPTER_CODE = awaiting_adapter(print).__code__


class LastGood(Policy[LastGoodSettings], Interceptor):
    """When a call fails, returns the last result of the same function for the same `key`.

    It does so for transient errors and rejections. Any other error is raised, and drops the stored
    result. If no result is younger than `max_age`, the error is raised too. This is not a cache:
    every call is made.
    """

    __slots__ = ("_dropped_at", "_entries", "_missed", "_served", "_unkept")

    kind = "last_good"
    settings_type = LastGoodSettings

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[LastGoodKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._entries: OrderedDict[Hashable, _CachedResult] = OrderedDict()
        # When each key's result was dropped, so that a slower, older call cannot store one again.
        # This is separate from the results, so that a flood of 404s cannot evict them.
        self._dropped_at: OrderedDict[Hashable, int] = OrderedDict()
        self._served = self._missed = self._unkept = 0

    @property
    def metrics(self) -> LastGoodMetrics:
        """The number of stored results, and of failed calls that found one or did not."""
        with self.lock:
            self._trim()
            return LastGoodMetrics(len(self._entries), self._served, self._missed, self._unkept)

    def clear(self) -> None:
        """Forget every result."""
        with self.lock:
            self._entries.clear()

    def check_function(self, fn: Fn, shape: Shape) -> None:
        if shape not in (Shape.PLAIN, Shape.COROUTINE):
            raise TypeError(
                f"{self.title} cannot keep the items of the {shape.value} {name_of(fn)}. "
                "Guard a function that returns them as a list."
            )
        if self.current_settings.key == "arguments" and keys.has_self(fn):
            raise self._key_error(fn, "self")

    def intercept(self, call: Call) -> Steps[Any]:
        """Make the call and store its result. If it fails, return the stored result."""
        key, started = self._key_of(call.function, call.args, call.kwargs), self.clock.now()
        try:
            result = yield call
        except Exception as error:
            if (entry := self._after_error(key, started, error)) is None:
                raise
            return entry.result
        # A stream or a future has no outcome yet, and can be read only once.
        is_finished = kind_of(result) in (None, ResultKind.AWAITABLE)
        return self._after_result(key, started, result) if is_finished else result

    def _key_of(self, fn: Fn, args: Args, kwargs: Kwargs) -> Hashable:
        """Return the call's key. This runs before the call, which may change its arguments."""
        if getattr(fn, "__code__", None) is _ADAPTER_CODE:
            fn = fn.__wrapped__  # type: ignore[attr-defined]
        if isinstance(fn, Repeatable):  # It represents one call, which no other will match.
            return _NO_KEY
        key_function = self.current_settings.key
        try:
            if isinstance(key_function, str):
                return keys.key_from_arguments(fn, args, kwargs)
            return keys.key_from_value(fn, key_function(args, kwargs))
        except keys.OpaqueValue as opaque:
            raise self._key_error(fn, str(opaque)) from None

    def _key_error(self, fn: Fn, what: str) -> TypeError:
        return TypeError(
            f"{self.title} cannot make a key from {what} for {name_of(fn)}, because it could "
            "belong to another user in the next call. Give key= a function of (args, kwargs) that "
            "returns the plain values on which the result depends, such as the user's id."
        )

    def _after_result(self, key: Hashable, started: int, result: Any) -> Any:
        """Store a good result. Returns `result`, or the stored one if `result` is a failure."""
        settings = self.current_settings
        status = None if key is _NO_KEY else classify.response_status(result)
        if settings.result_predicate is not None:
            has_failed = settings.result_predicate(result)
        else:
            has_failed = classify.is_transient_status(status)
        if has_failed:
            entry = self._serve(key, None)
            return result if entry is None else entry.result
        if status is not None and status >= 400 and settings.result_predicate is None:
            self._drop(key, self.clock.now())
            return result
        if key is _NO_KEY:
            self._not_kept("it is a response; guard the function that returns the parsed reply")
            return result
        try:
            kept = self._copy(result)
        except Exception:  # Whatever an object's own `__deepcopy__` or `__reduce__` raises.
            self._not_kept(f"a {type(result).__name__} cannot be copied")
            self._drop(key, started)
        else:
            self._keep(key, _CachedResult(started, kept))
        return result

    def _after_error(self, key: Hashable, started: int, error: Exception) -> _CachedResult | None:
        """Return the stored result that replaces `error`, or `None` to raise the error."""
        settings = self.current_settings
        served = (_REJECTION, *(settings.serve_on_exceptions or (TRANSIENT,)))
        # One other error in a group is enough to serve nothing: it may say that access has ended.
        if (
            matches_all(error, served)
            and not matches(error, settings.ignore_exceptions)
            and not classify.forbids_retry(error)
        ):
            return self._serve(key, error)
        # Use the current time: this error may be newer than the result of a call that started
        # later.
        self._drop(key, self.clock.now())
        return None

    def _serve(self, key: Hashable, error: Exception | None) -> _CachedResult | None:
        """Return a copy of the stored result, if it is young enough, and count a hit or a miss."""
        with self.lock:
            entry, now = self._entries.get(key), self.clock.now()
            if entry is not None and now - entry.as_of > nanos(self.current_settings.max_age):
                entry = None
            self._served += entry is not None
            self._missed += entry is None
        if entry is None:
            self.emit(LastGoodMissed, error)
            return None
        self.emit(LastGoodServed, (now - entry.as_of) / SECOND, error)
        return _CachedResult(entry.as_of, self._copy(entry.result))

    def _copy(self, result: Any) -> Any:
        return copy.deepcopy(result) if self.current_settings.copy_results else result

    def _keep(self, key: Hashable, entry: _CachedResult) -> None:
        """Store `entry`, unless a newer call has stored or dropped a result for this key."""
        with self.lock:
            newest = max(self._entries.get(key, entry).as_of, self._dropped_at.get(key, 0))
            if newest <= entry.as_of:
                self._entries[key] = entry
                self._entries.move_to_end(key)
            self._trim()

    def _drop(self, key: Hashable, as_of: int) -> None:
        """Remove the result of `key`. No call that started before `as_of` may store another."""
        with self.lock:
            self._entries.pop(key, None)
            self._dropped_at[key] = max(as_of, self._dropped_at.pop(key, 0))
            while len(self._dropped_at) > self.current_settings.max_entries:
                self._dropped_at.popitem(last=False)

    def _trim(self) -> None:
        """Remove the results that are too old or too many. The caller holds the lock."""
        entries, settings = self._entries, self.current_settings
        oldest = self.clock.now() - nanos(settings.max_age)
        while entries and (
            len(entries) > settings.max_entries or next(iter(entries.values())).as_of < oldest
        ):
            entries.popitem(last=False)

    def _not_kept(self, reason: str) -> None:
        """Count a result that could not be stored, and log the first one."""
        with self.lock:
            self._unkept += 1
            is_first = self._unkept == 1
        if is_first:
            log.warning("%s cannot keep a result: %s", self.title, reason)

    def on_settings_changed(self, before: LastGoodSettings) -> None:
        # A result stored under the old settings could match the wrong call, or be shared with a
        # caller.
        settings = self.current_settings
        if (before.key, before.copy_results) != (settings.key, settings.copy_results):
            self._entries.clear()
        self._trim()
