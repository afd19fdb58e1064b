"""A JSON Schema of the configuration, so that editors can complete and check keys.

It is generated from the declared settings of each kind of policy, such as retry, so it includes the
kinds that users register. Each key is listed in three spellings: `maxAttempts`, `max-attempts` and
`max_attempts`.
"""

from typing import Any

from seawall.config.entries import INSTANCE_SECTIONS, ROOTS
from seawall.config.problems import camel
from seawall.config.values import plain
from seawall.config.work_kinds import WorkKind, work_kinds
from seawall.core import settings as validators
from seawall.core.kinds import WITHOUT_EFFECT, PolicyKind
from seawall.core.settings import REQUIRED, SettingSpec, Validator
from seawall.policies.kinds import CHAOS, all_kinds

Schema = dict[str, Any]

_TAGS = {"type": ["object", "null"], "description": "Extra labels on exported metrics."}
_CHAOS_SWITCH = {"description": "False turns every chaos off, whatever else is written."}
_DURATION = r"^\s*([+]?[0-9_.]+\s*([nNuUmM]?[sS]|[mMhHdD])?|[+]?[pP][0-9.,tTwWdDhHmMsS]+)\s*$"


def json_schema() -> Schema:
    """Return the schema. It accepts other Spring keys, and keys with dots, unchecked."""
    definitions: Schema = {}
    sections: Schema = {}
    for kind in (*work_kinds().values(), *all_kinds()):
        definitions[kind.name] = _section(kind)
        definitions[f"{kind.name}_settings"] = _settings(kind)
        for name in (kind.section, *_spellings(kind.name)):
            sections[name] = {"$ref": f"#/definitions/{kind.name}"}
    roots: Schema = {root: {"type": ["object", "null"], "properties": sections} for root in ROOTS}
    dotted = {f"{root}.{name}": each for root in ROOTS for name, each in sections.items()}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "seawall configuration",
        "type": "object",
        "properties": roots | dotted,
        "definitions": definitions,
    }


def _section(kind: PolicyKind) -> Schema:
    """Return the schema of one kind's section, such as `resilience4j.retry`."""
    by_name = {
        "type": ["object", "null"],
        "additionalProperties": {"$ref": f"#/definitions/{kind.name}_settings"},
        "patternProperties": {r"\.": {}},
    }
    if isinstance(kind, WorkKind):
        return _closed(dict.fromkeys(("configs", *INSTANCE_SECTIONS), by_name))
    order = _or_text({"type": "integer"}, r"^-?[0-9]+$")
    order["description"] = "Where `protect` puts this kind. A lower order is further out."
    orders = {f"{each}_aspect_order" for each in (kind.name, kind.role or kind.name)}
    return _closed(
        {
            **dict.fromkeys(("configs", *INSTANCE_SECTIONS), by_name),
            **{spelling: order for name in sorted(orders) for spelling in _spellings(name)},
            "tags": _TAGS,
            "metrics": {},
            "enabled": _CHAOS_SWITCH if kind is CHAOS else {},
        }
    )


def _settings(kind: PolicyKind) -> Schema:
    described: Schema = {
        name: {"description": "Has no effect here."}
        for name in WITHOUT_EFFECT
        if validators.relaxed(name) in kind.keys
    }
    for old, (now, *_) in kind.old_names.items():
        described[old] = _setting(kind.options[now]) | {"description": f"Now {camel(now)}."}
    described |= {name: _setting(option) for name, option in kind.options.items()}
    return _closed({key: each for name, each in described.items() for key in _spellings(name)})


def _setting(option: SettingSpec) -> Schema:
    schema = _values(option.validator) | {"description": option.doc}
    if option.default not in (None, REQUIRED, ()):
        schema["default"] = plain(option.validator, option.default)
    return schema


def _values(validator: Validator) -> Schema:
    """Return the schema of the values that `validator` accepts in a file."""
    if isinstance(validator, validators.Boolean):
        return _or_text({"type": "boolean"}, _any_case("true", "false", "yes", "no", "on", "off"))
    if isinstance(validator, validators.Integer):
        whole = {"type": "integer", "minimum": validator.minimum, "maximum": validator.maximum}
        return _or_text(whole, r"^[0-9_]+$")
    if isinstance(validator, validators.Number):
        lower = "exclusiveMinimum" if validator.above else "minimum"
        upper = "exclusiveMaximum" if validator.below else "maximum"
        return _or_text(
            {"type": "number", lower: validator.minimum, upper: validator.maximum}, r"^[0-9.]+$"
        )
    if isinstance(validator, validators.Duration):
        return _or_text({"type": "number", "minimum": 0}, _DURATION)
    if isinstance(validator, validators.Choice):
        names = _any_case(*(each.name for each in validator.members))
        return _or_text({"enum": [each.value for each in validator.members]}, names)
    if isinstance(validator, validators.Exceptions):
        return {"type": ["array", "string", "null"], "items": {"type": "string"}}
    if isinstance(validator, validators.Function) and validator.words:
        return {"type": ["string", "null"], "examples": list(validator.words)}
    if isinstance(validator, validators.Function | validators.Instance):
        return {"type": ["string", "null"]}
    return dict(_TAGS) if isinstance(validator, validators.Tags) else {}


def _or_text(native: Schema, pattern: str) -> Schema:
    """Any value may also be quoted, left empty or given by a placeholder."""
    return {"anyOf": [native, {"type": ["string", "null"], "pattern": rf"{pattern}|\$\{{|^$"}]}


def _any_case(*words: str) -> str:
    def letters(word: str) -> str:
        return "".join("[-_]?" if it == "_" else f"[{it.lower()}{it.upper()}]" for it in word)

    return f"^({'|'.join(map(letters, words))})$"


def _closed(properties: Schema) -> Schema:
    return {
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": {r"[.\[]": {}},
        "additionalProperties": False,
    }


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys((camel(name), name.replace("_", "-"), name)))
