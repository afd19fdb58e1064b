"""Chooses how long a job or a step waits after a policy has rejected one of its calls.

Such work is *deferred*: it runs again later, and uses up none of its attempts. Queues and workflows
each have one `RejectionBackoff` in a worker. Times are in nanoseconds.
"""

from seawall.core import classify
from seawall.core.clock import Clock
from seawall.core.durations import MAX_DURATION, MILLISECOND, SECOND
from seawall.core.errors import CallNotPermitted

#: No backoff is longer. A rejection that asks for a longer wait gets it, except a rate limiter's.
MAX_BACKOFF = 300 * SECOND
_FIRST_BACKOFF = 10 * MILLISECOND
_MAX_JITTER = MAX_BACKOFF // 10
# A limiter's permits can come back before its `retry_after`: by a refund, a raised limit or a
# reset. So work asks again after these waits, and then repeats the last one.
_RECHECKS = (5 * SECOND, 20 * SECOND, 80 * SECOND, MAX_BACKOFF)
# Rejected work comes back this much faster than work has recently succeeded, so that the limit
# stays in full use and a raised limit is noticed.
_HEADROOM = 1.5
# Each rejection in a row multiplies the longest wait by this. So a job that is rejected once,
# perhaps for its own key only, does not wait for the whole backlog.
_SPREAD = 8


def backoff(deferrals: int, requested: int, random: float) -> int:
    """Return the wait, with jitter, for work that was deferred `deferrals` times in a row."""
    minimum = min(_FIRST_BACKOFF << min(deferrals, 20), MAX_BACKOFF)
    return _with_jitter(max(requested, minimum), random)


def _with_jitter(wait: int, random: float) -> int:
    return min(wait + int(min(wait // 10, _MAX_JITTER) * random), MAX_DURATION)


class RejectionBackoff:
    """Spreads the rejected work of one queue or workflow over the time that it needs to succeed.

    If every rejected job came back after the rejection's `retry_after`, a backlog of n jobs behind
    a limiter would cost n * n claims. Threads share this without a lock: a race only changes the
    length of a wait.
    """

    def __init__(self, clock: Clock) -> None:
        #: Attempts that have returned.
        self.successes = 0
        self._clock = clock
        #: Two samples of the time and of `successes`, from which the rate of successes is computed.
        self._older = self._newer = (clock.now(), 0)
        self._next_at = 0

    def wait(self, rejection: BaseException, deferrals: int) -> int:
        """The nanoseconds to wait after `rejection`, which follows `deferrals` others in a row."""
        clock = self._clock
        seconds = classify.requested_wait(rejection, clock.wall() / SECOND)
        requested = SECOND if seconds is None else int(min(seconds * SECOND, MAX_DURATION))
        if requested > _RECHECKS[0] and classify.is_limiter_rejection(rejection):
            recheck = _with_jitter(_RECHECKS[min(deferrals, len(_RECHECKS) - 1)], clock.random())
            # Enough must be left for the next rejection to come this way too. `backoff` would
            # count the rechecks, and make the work late.
            if requested - recheck > 2 * _RECHECKS[0]:
                return recheck
            wait = _with_jitter(requested, clock.random())
        else:
            wait = backoff(deferrals, requested, clock.random())
        # A breaker lets everything through once it closes, so its backlog needs no spreading.
        if any(isinstance(leaf, CallNotPermitted) for leaf in classify.leaves(rejection)):
            return wait
        now = clock.now()
        interval = self._interval(now, max(requested, _FIRST_BACKOFF))
        max_wait = min(max(wait, 100 * MILLISECOND) * _SPREAD ** min(deferrals + 1, 6), MAX_BACKOFF)
        if interval is None or max_wait <= wait:
            return wait
        start_at = max(self._next_at, now + requested)
        if start_at - now > max_wait:
            return wait + int((max_wait - wait) * clock.random())
        self._next_at = start_at + int(interval / _HEADROOM)
        return max(wait, start_at - now)

    def _interval(self, now: int, period: int) -> int | None:
        """The recent time between two successes, or `None` if there were none."""
        period = max(period, 100 * MILLISECOND)
        if now - self._newer[0] >= 4 * period:
            self._older, self._newer = self._newer, (now, self.successes)
        since, before = self._newer if now - self._newer[0] >= 2 * period else self._older
        count = self.successes - before
        return max(now - since, period) // count if count > 0 else None
