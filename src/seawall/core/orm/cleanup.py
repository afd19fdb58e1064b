"""Cleans up ORM state around a call, as a web framework does around a request.

Policies, workers and health checks reuse their threads. Without this, one dropped connection would
fail every later call on its thread, a pooled connection would never return to its pool, and one
call could commit the writes of another.

`MovedCall` is for a call that runs on another thread while its caller waits. `run` and `run_async`
are for jobs and workflow steps. A *thread-bound* session is one that SQLAlchemy's `scoped_session`
keeps for each thread.
"""

import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from seawall.core.log import log
from seawall.core.orm import django_db, sessions
from seawall.core.orm.errors import OutsideTransaction, raise_outside_transaction
from seawall.core.unfinished import UnfinishedResult

T = TypeVar("T")

_LOST_WRITES = (
    "a coroutine left uncommitted writes in a SQLAlchemy session that belongs to the thread of the "
    "worker's event loop, so they were rolled back. Commit inside the function. All coroutines "
    "share that session, so use an AsyncSession or a plain function"
)


class MovedCall:
    """A call that was moved from its caller's thread to one of seawall's threads.

    It leaves no session or transaction open on that thread.

    The call cannot use the Django databases in `blocked`. Writes that it leaves uncommitted are
    rolled back. If `strict` is true, it then raises `OutsideTransaction` instead of returning.
    """

    __slots__ = ("_blocked", "_call", "_strict", "leftovers")

    def __init__(self, call: Callable[[], Any], blocked: Sequence[str], strict: bool) -> None:
        self._call, self._blocked, self._strict = call, blocked, strict
        #: The SQLAlchemy sessions that the call left open, and that `run` has closed.
        self.leftovers: Sequence[sessions.ClosedSession] = ()

    def run(self) -> Any:
        """Make the call on this thread, and clean up. It can be made only once."""
        call = self._call
        del self._call  # The future keeps this object, and need not keep the arguments.
        watch = sessions.SessionWatch() if "sqlalchemy.orm" in sys.modules else None
        try:
            has_django = "django.db" in sys.modules
            result = django_db.run(call, self._blocked, self._strict) if has_django else call()
        except UnfinishedResult as unfinished:  # It wraps a result, such as a stream.
            self._close(watch, unfinished)
            raise
        except BaseException:
            sessions.close(watch)
            raise
        if "sqlalchemy.orm" in sys.modules:
            self._close(watch, None)
        return result

    def _close(
        self, watch: sessions.SessionWatch | None, unfinished: UnfinishedResult | None
    ) -> None:
        """Close the sessions of a call that returned. If strict, raise if that loses writes."""
        self.leftovers = sessions.close(watch)
        if self._strict and any(each.lost_writes for each in self.leftovers):
            if unfinished is not None:
                unfinished.discard()
            raise_outside_transaction(
                "a function left uncommitted writes in a SQLAlchemy session that belongs to one of "
                "seawall's threads, where nobody could commit them, so they were rolled back. "
                "Commit inside the function. To commit in the caller, give the time limiter "
                "inline=True, or use a Bulkhead in place of a thread pool."
            )

    def hand_over(self, result: Any) -> Any:
        """On the caller's thread, move the rows that the call loaded to the caller's sessions."""
        leftovers, self.leftovers = self.leftovers, ()
        if not all(map(sessions.adopt, leftovers)):
            raise_outside_transaction(
                "a function committed a SQLAlchemy session on one of seawall's threads, which did "
                "not commit the writes in the caller's own session. Commit those first, give the "
                "time limiter inline=True, or use a Bulkhead in place of a thread pool."
            )
        return sessions.with_own_copies(result, leftovers)


def run(call: Callable[[], T]) -> T:
    """Run `call` on this reused thread, and clean up afterwards.

    Raises `OutsideTransaction` if the call returns with uncommitted writes in a thread-bound
    session.
    """
    result: T = MovedCall(call, (), strict=True).run()
    return result


def run_async(call: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
    """Await `call()`, and then close the connections that Django's async ORM opened for it."""
    return django_db.run_async(call) if "django.db" in sys.modules else call()


class LoopSessions:
    """Closes the thread-bound SQLAlchemy sessions that coroutines use on a worker's event loop.

    All coroutines on the loop share such a session, so it is closed only when the last one ends.
    """

    def __init__(self) -> None:
        self._watch: sessions.SessionWatch | None = None
        self._running = self._started = 0

    async def run(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Await `call()`. If no other coroutine is running then, close the loop's sessions."""
        if not self._running:
            self._watch, self._started = sessions.SessionWatch(weak=True), 0
        self._running += 1
        self._started += 1
        try:
            result = await run_async(call)
        finally:
            self._running -= 1
            lost = not self._running and any(it.lost_writes for it in sessions.close(self._watch))
            if lost and self._started > 1:  # Any of the coroutines may have written.
                log.error(_LOST_WRITES)
        if lost and self._started == 1:
            raise OutsideTransaction(_LOST_WRITES)
        return result
