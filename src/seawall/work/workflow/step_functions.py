"""Checks and converts what a step's `delay=`, `each=` and `input=` functions return.

A worker runs these functions as it runs a step, and stores their results as JSON. `ChildInputs`
combines `each` and `input` into one function.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from inspect import isawaitable
from itertools import islice
from typing import Any

from seawall.core.durations import MAX_DURATION, SECOND, to_nanos
from seawall.core.errors import PermanentError
from seawall.work.conversion import Converter
from seawall.work.payloads import InvalidPayload, StoredValueMismatch, decode
from seawall.work.workflow.context import StepContext

#: The items of one fan-out, and their size as JSON.
MAX_ITEMS = 10_000
MAX_LIST_BYTES = 4 * 2**20
#: The parents above one run.
MAX_DEPTH = 10


@dataclass(frozen=True, slots=True)
class ChildInputs:
    """Makes the list of the inputs of a step's children, as plain JSON.

    There is one for each value from `each`, or a single one without it. `input`, if given, turns
    the context into the input. Otherwise that is the value, or the parent's own input.
    """

    each: Callable[[Any], Any] | None
    input: Callable[[Any], Any] | None
    is_workflow: bool
    converter: Converter = field(compare=False)

    def __call__(self, ctx: StepContext) -> list[Any]:
        self._check_depth(ctx)
        values = [None] if self.each is None else _items(self.each(ctx))
        inputs = _InputList(self.converter, self.each is not None)
        for index, value in enumerate(values):
            inputs.add(self._input(ctx, index, value))
        return inputs.stored

    async def call_async(self, ctx: StepContext) -> list[Any]:
        """Like calling it, if `each` or `input` is a coroutine function."""
        self._check_depth(ctx)
        values = [None] if self.each is None else _items(await _of(self.each(ctx)))
        inputs = _InputList(self.converter, self.each is not None)
        for index, value in enumerate(values):
            inputs.add(await _of(self._input(ctx, index, value)))
        return inputs.stored

    def _check_depth(self, ctx: StepContext) -> None:
        if (
            self.is_workflow
            and "parent" in ctx._start
            and ctx._start["parent"]["depth"] >= MAX_DEPTH
        ):
            raise PermanentError(f"child workflows can be nested at most {MAX_DEPTH} deep")

    def _input(self, ctx: StepContext, index: int, value: Any) -> Any:
        if self.each is not None:
            ctx.index, ctx.item = index, value
        if self.input is not None:
            return self.input(ctx)
        if self.each is not None:
            return value
        try:
            return self.converter.load(ctx._start["input"], "the parent's input")
        except StoredValueMismatch as error:
            raise InvalidPayload(f"{error}. Give the child its own, with input=") from None


class _InputList:
    """Collects inputs as JSON, and stops as soon as they are too large."""

    def __init__(self, converter: Converter, are_items: bool) -> None:
        self._converter, self._are_items, self._size = converter, are_items, 0
        self.stored: list[Any] = []

    def add(self, value: Any) -> None:
        name = f"item {len(self.stored)}" if self._are_items else "the child's input"
        text = self._converter.encode(value, name)
        self._size += len(text.encode())
        if self._size > MAX_LIST_BYTES:
            raise InvalidPayload(
                f"the items are over the limit of {MAX_LIST_BYTES // 2**20} MiB of JSON. "
                "Pass ids, and read the rest in the step"
            )
        self.stored.append(decode(text))


def delay_of(value: object) -> dict[str, int]:
    """Convert the result of a `delay=` function to `{"at": time}` or `{"after": duration}`."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidPayload("delay returned a datetime with no time zone")
        return {"at": int(value.timestamp() * SECOND)}
    # The difference to a time that has passed is negative.
    if (isinstance(value, timedelta) and value < timedelta()) or (
        isinstance(value, int | float) and value < 0
    ):
        return {"after": 0}
    try:
        return {"after": min(to_nanos(value), MAX_DURATION)}
    except (TypeError, ValueError, OverflowError):
        raise InvalidPayload(
            'delay must return a duration, such as "3d" or a timedelta, or a datetime with a time '
            f"zone; it returned a value of type {type(value).__name__} that is neither"
        ) from None


def _items(values: object) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise InvalidPayload(f"each must return a list, not a {type(values).__name__}")
    items = list(islice(values, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise InvalidPayload(
            f"each returned more than {MAX_ITEMS:,} items, which is the limit. Make each item a "
            "batch, or a child workflow with a fan-out of its own"
        )
    return items


async def _of(result: Any) -> Any:
    """Return `result`, after awaiting it if it is awaitable."""
    return await result if isawaitable(result) else result
