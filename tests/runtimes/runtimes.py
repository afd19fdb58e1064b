"""The ways to run calls concurrently. Under a patch by gevent, `Threads` runs greenlets."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import trio

HANG = 60


class Threads:
    is_async = False

    def __init__(self):
        self.test_ended = threading.Event()

    def function(self, body, seconds=0):
        """A function that waits for `seconds`, and then returns `body()`."""

        def function():
            self.test_ended.wait(seconds)
            return body()

        return function

    def outcomes(self, *functions):
        """Call all the functions at once. Returns each one's result or error."""
        with ThreadPoolExecutor(len(functions)) as pool:
            futures = [pool.submit(each) for each in functions]
            return [each.exception() or each.result() for each in futures]

    def outcome(self, function):
        return self.outcomes(function)[0]


class Asyncio(Threads):
    is_async = True
    sleep = staticmethod(asyncio.sleep)

    def run(self, main):
        return asyncio.run(main())

    def function(self, body, seconds=0):
        async def function():
            await self.sleep(seconds)
            return body()

        return function

    def outcomes(self, *functions):
        found = [None] * len(functions)

        async def call(index):
            try:
                found[index] = await functions[index]()
            except Exception as error:
                found[index] = error

        async def main():
            async with anyio.create_task_group() as tasks:
                for index in range(len(functions)):
                    tasks.start_soon(call, index)

        self.run(main)
        return found


class Trio(Asyncio):
    sleep = staticmethod(trio.sleep)

    def run(self, main):
        return trio.run(main)
