"""Keeps a call's permits until the future that the call returned is done.

If a guarded function returns a future, its work has only begun. A bulkhead must stay occupied, and
a circuit breaker must record the future's outcome. `returned_work.py` calls `hold_until_done` for
this. A `HeldPermit` stands for one policy that admitted the call, and releasing it reports the
outcome to that policy.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from seawall.core.results import is_grpc_aio
from seawall.core.unfinished import HeldPermit, release_all, start_in_background


def hold_until_done(future: Any, permits: Sequence[HeldPermit]) -> Any:
    """Release `permits` with the outcome of `future`. Returns the future for the caller."""
    if not permits:
        return future
    if type(future) in (Future, _ChainedFuture):
        return _ChainedFuture(future, permits)
    release = _release_grpc_aio if is_grpc_aio(type(future)) else _release
    future.add_done_callback(lambda done: release(done, permits))
    return future


def _release(future: Any, permits: Sequence[HeldPermit]) -> None:
    if future.cancelled():
        # A caller stops reading a gRPC stream by cancelling it, so this is not a failure of the
        # server. `GeneratorExit` tells the policies that the caller stopped reading.
        release_all(permits, GeneratorExit())
    elif (error := future.exception()) is not None:
        release_all(permits, error)
    else:
        release_all(permits, None, future.result())


def _release_grpc_aio(call: Any, permits: Sequence[HeldPermit]) -> None:
    """An asyncio gRPC call reports its status only through coroutines."""
    import asyncio

    async def read_status() -> None:
        try:
            await call.code()
            await call.wait_for_connection()  # On a finished call, this raises the call's error.
        except asyncio.CancelledError:
            release_all(permits, GeneratorExit())
        except Exception as error:
            release_all(permits, error)
        else:
            release_all(permits, None)

    start_in_background(read_status())


class _ChainedFuture(Future[Any]):
    """Mirrors another future, and ends only after the permits have been released.

    A future wakes its waiters before it runs its callbacks. With a callback alone, the caller's
    next call could find the bulkhead still full.
    """

    def __init__(self, source: Future[Any], permits: Sequence[HeldPermit]) -> None:
        super().__init__()
        self._source, self._permits = source, permits
        source.add_done_callback(self._finish)

    def cancel(self) -> bool:
        return self._source.cancel()

    def running(self) -> bool:
        return self._source.running()

    def _finish(self, source: Future[Any]) -> None:
        """Release the permits, and then copy the outcome of `source`."""
        try:
            _release(source, self._permits)
        finally:
            if source.cancelled():
                super().cancel()
                self.set_running_or_notify_cancel()
            elif (error := source.exception()) is not None:
                self.set_exception(error)
            else:
                self.set_result(source.result())
