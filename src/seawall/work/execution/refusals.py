"""How long a job or a step waits after a policy has refused one of its calls."""

from seawall.core import classify
from seawall.core.clock import Clock
from seawall.core.durations import MAX_DURATION, MILLISECOND, SECOND
from seawall.core.errors import CallNotPermitted

#: No backoff is longer. A refusal that asks for a longer wait gets it.
MAX_BACKOFF = 300 * SECOND
_FIRST_BACKOFF = 10 * MILLISECOND
# Refused work comes back this much faster than work has been getting through, so that the limit
# stays in use and a higher one is noticed.
_HEADROOM = 1.5
# Each refusal lets the backlog put a job off this many times further. A job that is refused once,
# perhaps under a key of its own, is not sent to the end of a long line.
_SPREAD = 8


def backoff(deferrals: int, asked: int, random: float) -> int:
    """The wait, with jitter, of work that has been put off `deferrals` times in a row before."""
    least = min(_FIRST_BACKOFF << min(deferrals, 20), MAX_BACKOFF)
    return min(int(max(asked, least) * (1 + random / 10)), MAX_DURATION)


class RefusalBackoff:
    """Spreads the refused work of one queue or workflow over the time that it needs to get through.

    If every refused job came back after the refusal's `retry_after`, a backlog of n jobs behind a
    limiter would cost n * n claims. Threads share this without a lock: a race only skews a wait.
    """

    def __init__(self, clock: Clock) -> None:
        #: Attempts that have returned.
        self.successes = 0
        self._clock = clock
        #: The time, and `successes` then.
        self._older = self._newer = (clock.now(), 0)
        self._next_at = 0

    def wait(self, refusal: BaseException, deferrals: int) -> int:
        """The nanoseconds to wait after `refusal`, which follows `deferrals` others in a row."""
        clock = self._clock
        seconds = classify.requested_wait(refusal, clock.wall() / SECOND)
        asked = SECOND if seconds is None else int(min(seconds * SECOND, MAX_DURATION))
        wait = backoff(deferrals, asked, clock.random())
        # A breaker lets everything through once it closes, so its backlog needs no spreading.
        if any(isinstance(leaf, CallNotPermitted) for leaf in classify.leaves(refusal)):
            return wait
        now = clock.now()
        interval = self._interval(now, max(asked, _FIRST_BACKOFF))
        most = min(max(wait, 100 * MILLISECOND) * _SPREAD ** min(deferrals + 1, 6), MAX_BACKOFF)
        if interval is None or most <= wait:
            return wait
        turn = max(self._next_at, now + asked)
        if turn - now > most:
            return wait + int((most - wait) * clock.random())
        self._next_at = turn + int(interval / _HEADROOM)
        return max(wait, turn - now)

    def _interval(self, now: int, period: int) -> int | None:
        """The recent time between two successes, or `None` if there were none."""
        period = max(period, 100 * MILLISECOND)
        if now - self._newer[0] >= 4 * period:
            self._older, self._newer = self._newer, (now, self.successes)
        since, before = self._newer if now - self._newer[0] >= 2 * period else self._older
        count = self.successes - before
        return max(now - since, period) // count if count > 0 else None
