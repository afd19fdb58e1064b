"""`Hedge`: starts a second attempt while a slow first one is still running.

Users apply it to reads, to cut the latency of their slowest calls. This file starts the attempts,
on threads or in tasks. `race.py` chooses the winner, and `base.py` has the delay and the limits.

See `core/shapes.py` for *link* and `Shape`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from seawall.core.guard import Guard, chain
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, name_of
from seawall.core.threads.cache import THREAD_CACHE
from seawall.core.threads.offload import OffloadedCall, outcome_of, start_task
from seawall.core.waits import block, wait
from seawall.policies.hedge.base import HedgeBase
from seawall.policies.hedge.race import Race
from seawall.policies.hedge.settings import HedgeSettings
from seawall.policies.repeatable import repeatable


class Hedge(HedgeBase):
    """Starts another attempt when a call is slow, and returns the first result.

    Use it only for calls that are safe to make twice. A coroutine that loses is cancelled. A plain
    function runs on another thread, and one that loses runs to its end.
    """

    __slots__ = ()

    kind = "hedge"
    settings_type = HedgeSettings
    repeats_calls = True

    def check_function(self, fn: Fn, shape: Shape) -> None:
        if shape not in (Shape.PLAIN, Shape.COROUTINE):
            raise TypeError(
                f"{self.title} cannot race the {shape.value} {name_of(fn)} against itself. "
                "Hedge the calls inside it."
            )

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        """Return the link that races the attempts of a call. Plain functions run on threads."""
        inner = chain(rest, shape)
        if shape is Shape.COROUTINE:
            return self._async_link(inner)

        def launch(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            call = OffloadedCall(partial(inner, fn, args, kwargs))
            THREAD_CACHE.start(call)
            return call.future

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            self.check_function(fn, shape)
            if not repeatable(fn).may_overlap():
                return inner(fn, args, kwargs)
            race = Race(self, launch, (fn, args, kwargs), can_cancel=False)
            return outcome_of(block(race.run(self.start_call())))

        return link

    def _async_link(self, inner: Link) -> Link:
        """Return the link for coroutines, whose attempts run in tasks."""

        def launch(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            return start_task(inner(fn, args, kwargs))

        async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            if not repeatable(fn).may_overlap():
                return await inner(fn, args, kwargs)
            race = Race(self, launch, (fn, args, kwargs), can_cancel=True)
            return outcome_of(await wait(race.run(self.start_call())))

        return link
