"""`ArgumentConverter`: turns the arguments of a call into the JSON that a job stores, and back.

Each task has one. `enqueue` calls `encode`, and the worker calls `decode`. Both check the arguments
against the function's signature, because the code may have changed between the two.
"""

from collections.abc import Callable
from functools import cached_property
from inspect import Parameter
from typing import Any, Optional

from seawall.core.shapes import Args, Kwargs
from seawall.work.conversion.annotations import scope_of, signature_of
from seawall.work.conversion.converter import Converter
from seawall.work.payloads import InvalidPayload, decode, encode

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
# The keywords of `Task.options` that are most often given to `enqueue` by mistake.
_OPTIONS = frozenset({"at", "conn", "delay", "expires", "key", "partition", "priority"})


class ArgumentConverter:
    """Checks and converts the arguments of one function. Error messages start with `title`.

    A payload is the JSON of `[args, kwargs]`, as the caller passed them. Defaults are not stored.
    """

    def __init__(self, fn: Callable[..., Any], title: str) -> None:
        self._title, self._signature = title, signature_of(fn)
        scope, parameters = scope_of(fn), self._signature.parameters.values()
        self._converters = {
            # `due: date = None` allows `None`, although it does not say so.
            each.name: Converter(each.annotation, scope, lambda it: Optional[it])  # noqa: UP045
            if each.default is None
            else Converter(each.annotation, scope)
            for each in parameters
        }
        self._positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        self._named = {each.name for each in parameters if each.kind in _NAMED}
        self._variadic = {each.kind: each.name for each in parameters}
        # The last number of arguments and names of keywords that fitted the signature.
        self._accepted_shape: tuple[Any, ...] = ()

    def encode(self, args: Args, kwargs: Kwargs) -> str:
        """Return the payload of a call. Raises `InvalidPayload`, which names the argument."""
        try:
            self._check_shape(args, kwargs)
        except InvalidPayload as error:
            if misplaced := sorted(_OPTIONS.intersection(kwargs) - self._named):
                hint = f"To set a job's option, write .options({misplaced[0]}=...).enqueue(...)"
                raise InvalidPayload(f"{error}. {hint}") from None
            raise
        try:
            if self._is_plain:
                try:
                    return encode([list(args), kwargs], "the list of arguments")
                except InvalidPayload:
                    pass  # The slower way finds the argument at fault.
            converted = self._convert(Converter.dump, "the argument", args, kwargs)
            return encode(list(converted), "the list of arguments")
        except InvalidPayload as error:
            raise InvalidPayload(f"{self._title}: {error}") from None

    def decode(self, payload: str) -> tuple[Any, Kwargs]:
        """Return the arguments in `payload`. Raises `InvalidPayload` if they no longer fit."""
        args, kwargs = decode(payload)
        self._check_shape(args, kwargs)
        if self._is_plain:
            return args, kwargs
        return self._convert(Converter.load, f"{self._title}: the stored argument", args, kwargs)

    @cached_property
    def _is_plain(self) -> bool:
        return all(each.is_plain for each in self._converters.values())

    def _check_shape(self, args: Args, kwargs: Kwargs) -> None:
        """Raise `InvalidPayload` unless the signature accepts these positions and keywords."""
        if (shape := (len(args), *kwargs)) != self._accepted_shape:
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise InvalidPayload(
                    f"{self._title} cannot take these arguments: {error}"
                ) from None
            self._accepted_shape = shape

    def _convert(
        self, convert: Callable[[Converter, Any, str], Any], noun: str, args: Args, kwargs: Kwargs
    ) -> tuple[list[Any], Kwargs]:
        """Call `convert(converter, value, name)` for each argument. The name is for errors."""
        converters, count = self._converters, len(self._positional)
        new_args = [
            convert(converters[name], value, f"{noun} {name}")
            for name, value in zip(self._positional, args, strict=False)
        ]
        for index, value in enumerate(args[count:]):
            rest = self._variadic[Parameter.VAR_POSITIONAL]
            new_args.append(convert(converters[rest], value, f"{noun} {rest}[{index}]"))
        new_kwargs = {}
        for key, value in kwargs.items():
            name = key if key in self._named else self._variadic[Parameter.VAR_KEYWORD]
            label = key if key in self._named else f"{name}[{key!r:.40}]"
            new_kwargs[key] = convert(converters[name], value, f"{noun} {label}")
        return new_args, new_kwargs
