"""`Converter`: stores the values of one type annotation as JSON, and loads them again.

Tasks and workflows have one for each argument, input, signal and result. *Plain* JSON is dicts,
lists, text, numbers, booleans and `None`. Any other type goes through pydantic (`adapter.py`).
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from seawall.work import payloads
from seawall.work.conversion.annotations import Scope, is_plain, item_of, scope_of, signature_of
from seawall.work.conversion.comparison import find_unequal, format_path, json_parts
from seawall.work.conversion.subclasses import as_annotated
from seawall.work.payloads import InvalidPayload, StoredValueMismatch

if TYPE_CHECKING:
    from seawall.work.conversion.adapter import Adapter

_DECLARE_THE_TYPE = (
    "Or declare its type, and seawall converts it: annotate the argument or the result, or use "
    "input=, signals= or item= in a workflow"
)


class Converter:
    """Converts values as one annotation says. It reads the annotation at its first use.

    If the annotation is missing, plain or unusable, a value must be plain JSON, and is not checked
    against the annotation. Error messages start with the `name` that the caller gives, and never
    quote a value. Any thread may use a converter.
    """

    __slots__ = (
        "_adapter",
        "_annotation",
        "_derive",
        "_is_ready",
        "_is_result",
        "_obstacle",
        "_resolved",
        "_scope",
    )

    def __init__(
        self,
        annotation: Any = Any,
        scope: Scope | None = None,
        derive: Callable[[Any], Any] = lambda annotation: annotation,
        *,
        is_result: bool = False,
    ) -> None:
        """`derive` makes the annotation to use from the given one, once that is resolved."""
        self._annotation, self._scope, self._derive = annotation, scope or Scope({}, {}), derive
        self._adapter: Adapter | None = None
        #: Why the annotation cannot be used, if it cannot.
        self._obstacle: str | None = None
        self._resolved: Any = Any
        self._is_ready, self._is_result = False, is_result

    @classmethod
    def of_result(cls, fn: Callable[..., Any]) -> "Converter":
        """Return the converter of what `fn` returns."""
        try:
            return cls(signature_of(fn).return_annotation, scope_of(fn), is_result=True)
        except ValueError:  # Some built-in functions have no signature.
            return UNTYPED

    @classmethod
    def of_items(cls, fn: Callable[..., Any], item_annotation: Any = None) -> "Converter":
        """Return the converter of `item_annotation`, or else of the items that `fn` returns."""
        if item_annotation is not None:
            return cls(item_annotation, scope_of(fn))
        result = cls.of_result(fn)
        return cls(result._annotation, result._scope, item_of)

    @property
    def is_plain(self) -> bool:
        """Whether values are stored as they are."""
        if not self._is_ready:
            self._prepare()
        return self._adapter is None

    def encode(self, value: Any, name: str) -> str:
        """Return `value` as JSON text. Raises `InvalidPayload` if it does not fit."""
        if not self._is_ready:
            self._prepare()
        if self._adapter is not None:
            # A function that has returned has done its work, so rounding must not make it fail.
            return self._adapter.encode(value, name, any_float=self._is_result)
        try:
            return payloads.encode(value, name)
        except InvalidPayload:
            value = as_annotated(value, self._resolved)
        try:
            return payloads.encode(value, name)
        except InvalidPayload as error:
            if self._obstacle is not None:
                hint = f"Its annotation is not used: {self._obstacle}"
            elif str(error).endswith((payloads.USE_PLAIN_JSON, payloads.USE_ITS_VALUE)):
                hint = _DECLARE_THE_TYPE
            else:
                raise
            raise InvalidPayload(f"{error}. {hint}") from None

    def dump(self, value: Any, name: str) -> Any:
        """Like `encode`, but returns a new plain JSON value."""
        return payloads.decode(self.encode(value, name))

    def load(self, data: Any, name: str) -> Any:
        """Return a new value for the JSON `data`. Raises `StoredValueMismatch` if it cannot."""
        if not self._is_ready:
            self._prepare()
        return deepcopy(data) if self._adapter is None else self._adapter.load(data, name)

    def compare(self, first: Any, second: Any) -> str | None:
        """Return `None` if two JSON values load as equal values.

        Otherwise return where they differ, such as ` at ['total']`, or `""` for the whole value.
        """
        if not self._is_ready:
            self._prepare()
        path = find_unequal(first, second, json_parts)
        if path is not None and self._adapter is not None:
            with suppress(StoredValueMismatch):  # It was stored under another annotation.
                path = self._adapter.find_unequal(first, second)
        return None if path is None else f" at {format_path(path)}" if path else ""

    def _prepare(self) -> None:
        """Resolve the annotation, and build an adapter if needed.

        Two threads may safely do so at once.
        """
        try:
            annotation = self._resolved = self._derive(self._scope.resolve(self._annotation))
            needs_adapter = not is_plain(annotation)
        except Exception as error:  # Usually a name that is imported only for type checkers.
            self._obstacle, needs_adapter = f"{type(error).__name__}: {error}", False
        if needs_adapter:
            from seawall.work.conversion.adapter import Adapter, UnusableAnnotation

            try:
                self._adapter = Adapter(annotation, self._scope)
            except UnusableAnnotation as error:
                self._obstacle = str(error)
        self._is_ready = True


#: The converter of values that have no annotation.
UNTYPED = Converter()
