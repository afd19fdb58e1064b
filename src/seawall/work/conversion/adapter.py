"""`Adapter`: converts the values of one type annotation to JSON and back, with pydantic.

A `Converter` creates one when a job's argument or result is not plain JSON. Error messages never
quote a value, which may be a secret.

pydantic writes some values in a form that it cannot read back, such as a `SecretStr` or an instance
of a subclass. So each value is read back and compared before it is stored.
"""

import json
from typing import Any, get_args

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import ErrorType

from seawall.work import payloads
from seawall.work.conversion.annotations import Scope, rewrite
from seawall.work.conversion.comparison import Path, find_unequal, format_path
from seawall.work.conversion.fields import find_computed_float, find_loss, unpack
from seawall.work.conversion.structure import find_difference, normalize, stored_parts
from seawall.work.conversion.typed_dicts import accepting_typed_dicts
from seawall.work.payloads import InvalidPayload, StoredValueMismatch

_MAX_PROBLEMS = 3
_DOES_NOT_FIT = "does not fit its annotation"
_BUILT_IN_ERRORS = frozenset(get_args(ErrorType))
# A pydantic model has a configuration of its own, so these apply to all other types.
_FROM_CALLER = ConfigDict(extra="forbid", ser_json_bytes="base64", ser_json_inf_nan="constants")
_FROM_STORE = ConfigDict(extra="forbid", val_json_bytes="base64")
# Otherwise text for a `Path | str` would come back as a path, and for a `bytes | str` be decoded.
_TEXT_STAYS_TEXT = Field(union_mode="left_to_right")


class UnusableAnnotation(Exception):
    """pydantic cannot convert the values of an annotation."""


class Adapter:
    """The part of a `Converter` that needs pydantic.

    pydantic takes no configuration for a dataclass on its own, so each value is put in a list.
    """

    def __init__(self, annotation: Any, scope: Scope) -> None:
        in_list = list[annotation]
        try:
            self._writer = _build(rewrite(in_list), _FROM_CALLER, scope)
            self._reader = _build(rewrite(in_list, _TEXT_STAYS_TEXT), _FROM_STORE, scope)
        except Exception as error:
            # The rest is advice about pydantic's settings, which the user cannot follow here.
            first_sentence = str(error).partition("\n")[0].partition(". ")[0]
            raise UnusableAnnotation(f"{type(error).__name__}: {first_sentence}") from None

    def encode(self, value: Any, name: str, any_float: bool) -> str:
        """Return `value` as JSON text, or raise `InvalidPayload`.

        With `any_float`, a float for a `Decimal` may have any number of digits.
        """
        try:
            problem = _DOES_NOT_FIT
            checked = self._writer.validate_python([value])
            for is_rebuilt in (False, True):
                problem = "cannot be written as JSON"
                written = self._writer.dump_json(
                    checked, by_alias=False, round_trip=True, warnings=False
                )
                text = payloads.encode(normalize(checked, json.loads(written))[0], name)
                problem = "would not come back from JSON"
                difference = find_difference(checked[0], loaded := self._read(text))
                if difference is None or is_rebuilt or not difference.may_convert:
                    break
                problem, given = _DOES_NOT_FIT, checked[0]
                checked = self._writer.validate_python(
                    [unpack(given)], by_alias=False, by_name=True
                )
                if difference := find_loss(given, checked[0]):
                    break
            if difference is None and not any_float:
                difference = find_computed_float(value, loaded)
        except InvalidPayload:
            raise
        except Exception as error:
            message = f"{name} {problem}: {_explain(error)}"
        else:
            if difference is None:
                return text
            message = f"{name}{format_path(difference.path)} {difference.reason}"
        # Raised outside `except`, so that pydantic's error, which has the value, is not attached.
        raise InvalidPayload(message)

    def load(self, data: Any, name: str) -> Any:
        """Return the value for the JSON `data`, or raise `StoredValueMismatch`."""
        try:
            return self._read(json.dumps(data))
        except Exception as error:
            message = f"{name} {_DOES_NOT_FIT}: {_explain(error)}"
        raise StoredValueMismatch(message)

    def find_unequal(self, first: Any, second: Any) -> Path | None:
        """Return where the values for two JSON values differ. Raises `StoredValueMismatch`."""
        return find_unequal(self.load(first, "it"), self.load(second, "it"), stored_parts)

    def _read(self, text: str) -> Any:
        return self._reader.validate_json(f"[{text}]", by_alias=False, by_name=True)[0]


def _build(annotation: Any, config: ConfigDict, scope: Scope) -> TypeAdapter[Any]:
    with accepting_typed_dicts(annotation, config, scope):
        adapter = TypeAdapter[Any](annotation, config=config)
        # It does nothing unless a class refers to a name that is not in its module.
        adapter.rebuild(_types_namespace=scope.local)
    return adapter


def _explain(error: Exception) -> str:
    """Say what is wrong. An error's own text is not used, because it may quote the value."""
    if not isinstance(error, ValidationError):
        if "utf-8" in str(error):
            return (
                "it has text or bytes that are not UTF-8. For bytes in a pydantic model, set "
                "ser_json_bytes and val_json_bytes to 'base64' in its model_config"
            )
        return f"converting it raised {type(error).__name__}"
    details = error.errors(include_url=False, include_input=False)
    problems = list(dict.fromkeys(map(_describe, details[:_MAX_PROBLEMS])))
    if len(details) > _MAX_PROBLEMS:
        problems.append(f"and {len(details) - _MAX_PROBLEMS} more")
    return "; ".join(problems)


def _describe(detail: ErrorDetails) -> str:
    """Describe one of pydantic's validation errors, without quoting the value."""
    kind, context, path = detail["type"], detail.get("ctx", {}), detail["loc"][1:]
    if kind in ("value_error", "assertion_error") or kind not in _BUILT_IN_ERRORS:
        text = f"a validator rejected it ({kind})"
    elif "tag" in context:
        text = f"{context['discriminator']} should be one of {context['expected_tags']}"
    else:
        # What a parser says can quote the value.
        text = detail["msg"]
        for key in {"error", "encoding_error"} & context.keys():
            text = text.replace(str(context[key]), "").rstrip(",: ")
        text = text[:1].lower() + text[1:]
    if "[key]" in path:
        path, text = path[: path.index("[key]") - 1], f"a key is wrong, {text}"
    return f"at {format_path(path)}, {text}" if path else text
