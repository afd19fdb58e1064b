"""A manual clock for tests of several callers that sleep at the same time."""

from seawall.core.waits import Park, Signal
from seawall.testing import ManualClock


class StillClock(ManualClock):
    """Sleepers wait for `advance` instead of moving the clock themselves."""

    def sleep(self, duration):
        Park(self, Signal(), self.now() + duration).block()

    async def sleep_async(self, duration):
        await Park(self, Signal(), self.now() + duration).wait()
