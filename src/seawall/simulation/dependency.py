"""The modelled dependency: a fixed number of workers with a queue in front of them.

In a simulation, the user's policies guard calls to `Dependency.call` in place of a real service.
`Conditions` gives its capacity, latency and error rate. The runner changes them when an incident,
such as an outage, starts or ends.
"""

import math
import random
from asyncio import Future
from collections import deque

from seawall.core.durations import SECOND
from seawall.simulation.loop import VirtualLoop, resolve
from seawall.simulation.scenario import Conditions

# The 99th percentile of the standard normal distribution.
_Z_99 = 2.3263


class DependencyFailure(ConnectionError):
    """What a call to the modelled dependency raises when it fails. It is transient."""


class Dependency:
    """A simulated server that handles calls in order of arrival, with log-normal latency.

    Like most servers, it does not notice when a caller gives up, and still does the work.
    """

    def __init__(self, loop: VirtualLoop, conditions: Conditions, rng: random.Random) -> None:
        self.received = 0
        self._loop, self._conditions, self._rng = loop, conditions, rng
        self._busy = 0
        self._queue: deque[Future[bool]] = deque()

    def change(self, conditions: Conditions) -> None:
        self._conditions = conditions
        self._serve()

    async def call(self, key: int) -> int:
        """Wait for a worker and for the latency. Raises if the queue is full or the call fails."""
        self.received += 1
        conditions = self._conditions
        if self._busy >= conditions.capacity and len(self._queue) >= conditions.backlog:
            raise DependencyFailure
        reply = self._loop.create_future()
        self._queue.append(reply)
        self._serve()
        if not await reply:
            raise DependencyFailure
        return key

    def _serve(self) -> None:
        loop, conditions, rng = self._loop, self._conditions, self._rng
        while self._queue and self._busy < conditions.capacity:
            self._busy += 1
            seconds = conditions.latency * conditions.latency_spread ** (rng.gauss() / _Z_99)
            succeeds = rng.random() * 100 >= conditions.error_rate
            done_at = loop.now + math.ceil(seconds * SECOND)
            loop.schedule(done_at, self._finish, self._queue.popleft(), succeeds)

    def _finish(self, reply: "Future[bool]", succeeds: bool) -> None:
        self._busy -= 1
        resolve(reply, succeeds)
        self._serve()
