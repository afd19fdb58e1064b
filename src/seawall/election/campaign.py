"""The long-running form of an election: lead, call back, and stand again after a loss."""

import inspect
from collections.abc import Callable
from threading import Thread, current_thread
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from seawall.core.errors import ConfigError
from seawall.core.log import log
from seawall.core.shapes import name_of
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.election.canceller import Canceller
from seawall.election.errors import NotElected
from seawall.election.leadership import LeadershipContext
from seawall.election.settings import POLL
from seawall.election.term import Term

if TYPE_CHECKING:
    from seawall.election.election import LeaderElection

Callback: TypeAlias = Callable[[Term], object]


class Campaign:
    """Stands for election again and again, until `stop`. `LeaderElection.campaign` makes one.

    `run` and `run_async` do so on the caller's thread or task. As a `with` block, a campaign runs
    on a thread of its own, and stops at the end.
    """

    def __init__(
        self, election: "LeaderElection", on_elected: Callback, on_lost: Callback | None
    ) -> None:
        self._callbacks = (on_elected,) if on_lost is None else (on_elected, on_lost)
        if not all(map(callable, self._callbacks)):
            raise ConfigError(f"{election.title}: on_elected and on_lost must be functions")
        self._election, self._on_elected, self._on_lost = election, on_elected, on_lost
        self._stopped = Signal()
        self._tenure: LeadershipContext | None = None
        self._term: Term | None = None
        self._thread: Thread | None = None

    @property
    def term(self) -> Term | None:
        """The active term, if this process leads."""
        term = self._term
        return term if term is not None and term.active else None

    def run(self) -> None:
        """Campaign on this thread until `stop` is called."""
        self._refuse_coroutines()
        block(self._steps())

    async def run_async(self) -> None:
        """Like `run`. A coroutine `on_elected` is cancelled when its term ends."""
        await wait(self._steps())

    def start(self) -> Self:
        """Campaign on a daemon thread."""
        self._refuse_coroutines()
        if self._thread is not None:
            raise RuntimeError("this campaign has already been started")
        self._thread = Thread(target=self.run, name="seawall-campaign", daemon=True)
        self._thread.start()
        return self

    def stop(self) -> None:
        """Resign and stand no more. After `start`, also wait for the callbacks to finish."""
        self._stopped.set()
        if self._tenure is not None:
            self._tenure.call_off()
        if self._thread is not None and self._thread is not current_thread():
            self._thread.join()

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _refuse_coroutines(self) -> None:
        for callback in self._callbacks:
            if inspect.iscoroutinefunction(callback):
                raise TypeError(f"{name_of(callback)} is a coroutine function; await run_async")

    def _steps(self) -> Steps[None]:
        clock = self._election.clock
        while True:
            # Published before the flag is read, so that `stop` cannot miss it.
            tenure = self._tenure = LeadershipContext(self._election, None, may_be_called_off=True)
            if self._stopped.is_set:
                return
            try:
                term = self._term = yield from tenure.begin()
            except NotElected:
                return
            try:
                yield from self._serve(term)
            finally:
                yield from tenure.end()
            # Every standby gets a look first, in case the trouble lies with this process.
            yield Park(clock, self._stopped, clock.now() + POLL)

    def _serve(self, term: Term) -> Steps[None]:
        try:
            if (yield from self._call(self._on_elected, term, cancellable=True)):
                yield from term._sleep(None)
        finally:
            term.resign()
            if self._on_lost is not None:
                yield from self._call(self._on_lost, term, cancellable=False)

    def _call(self, callback: Callback, term: Term, *, cancellable: bool) -> Steps[bool]:
        try:
            yield _Invocation(callback, term, cancellable)
        except Exception:
            log.exception("%s: %s failed", self._election.title, name_of(callback))
            return False
        return True


class _Invocation(NamedTuple):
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
