"""Lets one test drive a guard with a plain function and with a coroutine function."""

import asyncio
import functools


class Sync:
    is_async = False

    def function(self, fn):
        """`fn` as this mode's kind of function."""
        return fn

    def run(self, fn, /, *args, **kwargs):
        """Call this mode's kind of function and return its result."""
        return fn(*args, **kwargs)

    def call(self, guard, fn, /, *args, **kwargs):
        """Decorate `fn` with `guard`, and call it."""
        return self.run(guard(self.function(fn)), *args, **kwargs)

    def method(self, owner, name, /, *args, **kwargs):
        """Call `owner.name`, or await `owner.name_async`."""
        return self.run(getattr(owner, name + "_async" * self.is_async), *args, **kwargs)

    def block(self, manager, body):
        """Run `body()` in a `with` or an `async with` block."""
        with manager:
            return body()


class Async(Sync):
    is_async = True

    def function(self, fn):
        @functools.wraps(fn)
        async def coroutine(*args, **kwargs):
            await asyncio.sleep(0)
            return fn(*args, **kwargs)

        return coroutine

    def run(self, fn, /, *args, **kwargs):
        return asyncio.run(fn(*args, **kwargs))

    def block(self, manager, body):
        async def main():
            async with manager:
                return body()

        return asyncio.run(main())
