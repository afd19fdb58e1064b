"""`Campaign`: takes part in a leader election until it is stopped, and calls the user's callbacks.

`election.lead()` leads once. A campaign is for a service that should lead whenever it can. It waits
to be elected, calls `on_elected`, waits for the term to end, calls `on_lost`, and starts again.

A *standby* is a process that waits to be elected.

See `core/waits.py` for `Steps`.
"""

import inspect
from collections.abc import Callable
from threading import Thread, current_thread
from typing import Any, NamedTuple, Self, TypeAlias

from seawall.core.errors import ConfigError
from seawall.core.event_loops import require_asyncio
from seawall.core.log import log
from seawall.core.shapes import name_of
from seawall.core.threads.start import start_thread
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.election.canceller import Canceller
from seawall.election.candidate import Candidate
from seawall.election.errors import NotElected
from seawall.election.leadership import LeadershipContext
from seawall.election.settings import POLL_INTERVAL
from seawall.election.term import Term

Callback: TypeAlias = Callable[[Term], object]


class Campaign:
    """Tries to become the leader, and tries again after each term, until `stop` is called.

    `LeaderElection.campaign` creates it. `run` and `run_async` use the caller's thread or task. In
    a `with` block, the campaign runs on its own thread, and stops at the end of the block.
    """

    def __init__(self, election: Candidate, on_elected: Callback, on_lost: Callback | None) -> None:
        self._callbacks = (on_elected,) if on_lost is None else (on_elected, on_lost)
        if not all(map(callable, self._callbacks)):
            raise ConfigError(f"{election.title}: on_elected and on_lost must be functions")
        self._election, self._on_elected, self._on_lost = election, on_elected, on_lost
        self._stopped = Signal()
        self._leadership: LeadershipContext | None = None
        self._term: Term | None = None
        self._thread: Thread | None = None

    @property
    def term(self) -> Term | None:
        """The active term, or `None` if this process does not lead."""
        term = self._term
        return term if term is not None and term.active else None

    def run(self) -> None:
        """Campaign on this thread until `stop` is called."""
        self._require_sync_callbacks()
        block(self._steps())

    async def run_async(self) -> None:
        """Like `run`. A coroutine `on_elected` is cancelled when its term ends."""
        require_asyncio("leader election")
        await wait(self._steps())

    def start(self) -> Self:
        """Campaign on a new daemon thread, and return at once."""
        self._require_sync_callbacks()
        if self._thread is not None:
            raise RuntimeError("this campaign has already been started")
        self._thread = start_thread("seawall-campaign", self.run)
        return self

    def stop(self) -> None:
        """Resign and end the campaign. After `start`, also wait for the callbacks to finish."""
        self._stopped.set()
        if self._leadership is not None:
            self._leadership.cancel()
        if self._thread is not None and self._thread is not current_thread():
            self._thread.join()

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _require_sync_callbacks(self) -> None:
        for callback in self._callbacks:
            if inspect.iscoroutinefunction(callback):
                raise TypeError(f"{name_of(callback)} is a coroutine function; await run_async")

    def _steps(self) -> Steps[None]:
        """The main loop: wait to be elected, lead, and start again, until stopped."""
        clock = self._election.clock
        while True:
            # Stored before the flag is read, so that `stop` cannot miss it.
            leadership = self._leadership = LeadershipContext(
                self._election, None, cancellable=True
            )
            if self._stopped.is_set:
                return
            try:
                term = self._term = yield from leadership.begin()
            except NotElected:
                return
            try:
                yield from self._lead(term)
            finally:
                yield from leadership.end()
            # Let every standby try first, in case the problem is in this process.
            yield Park(clock, self._stopped, clock.now() + POLL_INTERVAL)

    def _lead(self, term: Term) -> Steps[None]:
        try:
            if (yield from self._call(self._on_elected, term, cancellable=True)):
                yield from term._sleep(None)
        finally:
            term.resign()
            if self._on_lost is not None:
                yield from self._call(self._on_lost, term, cancellable=False)

    def _call(self, callback: Callback, term: Term, *, cancellable: bool) -> Steps[bool]:
        """Run a callback, and log its error. Returns whether it succeeded."""
        try:
            yield _Invocation(callback, term, cancellable)
        except Exception:
            log.exception("%s: %s failed", self._election.title, name_of(callback))
            return False
        return True


class _Invocation(NamedTuple):
    """A call of a user's callback, as a `Wait`. A `cancellable` one is cancelled with its term."""

    callback: Callback
    term: Term
    cancellable: bool

    def block(self) -> None:
        self.callback(self.term)

    async def wait(self) -> None:
        result: Any = self.callback(self.term)
        if not inspect.isawaitable(result):
            return
        if not self.cancellable:
            await result
            return
        canceller = Canceller(self.term, on_resigning=True)
        try:
            await result
        except BaseException as error:
            if not canceller.disarm(error):
                raise
        else:
            canceller.disarm(None)
