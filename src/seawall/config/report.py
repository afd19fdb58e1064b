"""Builds the report of `seawall check`, as JSON-compatible data.

The command prints this report. It has each policy's settings with the file and line of each value,
the worst-case time of a call, and all errors and warnings.

See `configuration.py` for *instance*, and `lint.py` for *chain*.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seawall.config.configuration import Configuration, InstanceConfig
from seawall.config.lint import lint_chain, lint_instance, unused_budgets
from seawall.config.names import NameResolver
from seawall.config.problems import ConfigProblem, Origin
from seawall.config.sources import Source, Sources
from seawall.config.values import plain
from seawall.config.worst_case import worst_case
from seawall.policies.kinds import all_kinds


def report(
    sources: Iterable[Source],
    profiles: Sequence[str] | None = None,
    names: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Read the sources as a registry would, and report all problems. No policy is built."""
    configuration = Configuration(Sources(sources, profiles).read(), NameResolver(names))
    instances = list(configuration.instances.values())
    kinds = (*all_kinds(), *configuration.work_kinds)
    defaults = [each for kind in kinds if (each := configuration.default(kind))]
    configs = [each for kind in kinds for each in configuration.named_configs(kind)]
    chains = {name: configuration.chain(name) for _, name in configuration.instances}
    problems = configuration.problems
    for instance in (*instances, *defaults):
        problems += lint_instance(instance) if instance.settings else ()
    for chain in chains.values():
        problems += lint_chain([each for each in chain if each.settings])
    for config, is_base in configs:
        # A base may leave out settings that its children supply, so the children get its warnings.
        if not is_base:
            problems += config.problems
            problems += lint_instance(config) if config.settings else ()
    problems += unused_budgets([*instances, *defaults], [each for each, _ in configs])
    problems = sorted(dict.fromkeys(problems), key=_place)
    return {
        "ok": all(each.severity != "error" for each in problems),
        "profiles": configuration.contents.profiles,
        "instances": [_instance(each) for each in instances],
        "work": [_instance(each) for each in configuration.work.values()],
        "defaults": [_instance(each) for each in defaults],
        "configs": [_instance(each) for each, _ in configs],
        "chains": [_chain(name, chain) for name, chain in chains.items()],
        "problems": [_problem(each) for each in problems],
    }


def _instance(instance: InstanceConfig) -> dict[str, Any]:
    """Describe one policy: each setting's value, and where that value comes from."""
    settings = {}
    for name, option in instance.kind.options.items():
        if written := instance.values.get(name):
            value = plain(option.validator, written.value)
            settings[name] = _setting(value, written.origin, written.key)
        elif instance.settings and not instance.problems and name in instance.kind.settings:
            # In a broken instance, a setting with no value may be the very one that failed.
            value = plain(option.validator, option.default)
            settings[name] = _setting(value, Origin("built-in"))
    if instance.budget is not None and "budget" not in instance.values:
        settings["budget"] = _setting(instance.budget, Origin("same name"))
    return {
        "kind": instance.kind.name,
        "name": instance.name,
        "ok": not instance.problems,
        "settings": settings,
    }


def _setting(value: object, origin: Origin, key: str | None = None) -> dict[str, Any]:
    return {"value": value, **_origin(origin), "key": key}


def _chain(name: str, chain: Sequence[InstanceConfig]) -> dict[str, Any]:
    """Describe a chain: its kinds, and the upper bounds for one call."""

    def bounds(with_retry_after: bool) -> dict[str, float | None] | None:
        if not chain or any(each.problems for each in chain):
            return None
        case = worst_case(chain, with_retry_after=with_retry_after)._asdict()
        return {key: None if it == math.inf else round(it, 9) for key, it in case.items()}

    return {
        "name": name,
        "kinds": [each.kind.name for each in chain],
        "worst_case": bounds(with_retry_after=False),
        "worst_case_with_retry_after": bounds(with_retry_after=True),
    }


def _problem(problem: ConfigProblem) -> dict[str, Any]:
    return {
        "severity": problem.severity,
        **_origin(problem.origin),
        "key": problem.key,
        "message": problem.message,
        "fix": problem.fix,
        "unmapped": problem.unmapped or None,
    }


def _origin(origin: Origin) -> dict[str, Any]:
    return {"source": origin.source, "line": origin.line}


def _place(problem: ConfigProblem) -> tuple[bool, str, int]:
    return problem.severity == "error", problem.origin.source, problem.origin.line or 0
