"""What a process tells the dashboard about its circuit breakers, besides their states.

A *report* says why a breaker has opened, and which of its keys are open. Each process writes its
reports to the store (`controller.py`), but only if it has any. The dashboard reads those of all
processes with `fleet_reports`.

See `policies/shared/__init__.py` for *backend*.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from seawall.core.redaction import clean_text
from seawall.core.shared_state import shared_state
from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.cause import OpenCause
from seawall.policies.breaker.state import State
from seawall.policies.overrides.storage import TIMEOUT

COLLECTION = "breaker-reports"
MAX_KEYS = 20
_MAX_KEY_LENGTH = 200


class BreakerReport(NamedTuple):
    """One breaker in one process. It is stored as a JSON list, so the order must not change.

    `cause` is why it is open or half-open. If it is disabled or only measures, `cause` is why it
    would be open. `keys` has up to `MAX_KEYS` of its `open_keys`, each with its state.
    """

    name: str
    state: State
    cause: OpenCause | None
    open_keys: int
    keys: Mapping[str, State]

    @classmethod
    def read(cls, fields: Sequence[Any]) -> Self:
        """Decode a report from its JSON list."""
        name, state, cause, open_keys, keys = fields[: len(cls._fields)]
        return cls(name, State(state), cause and OpenCause.read(cause), open_keys, keys)


Reports: TypeAlias = list[BreakerReport]


def reports_of(breakers: Iterable[BreakerBackend], *, with_secret_keys: bool) -> Reports:
    """Return the reports of those breakers that have a cause or open keys.

    Keys are often secrets. Without `with_secret_keys`, only a breaker with `log_keys` names them.
    """
    reports = []
    for breaker in breakers:
        state, cause = breaker.state_and_cause()
        limit = MAX_KEYS if with_secret_keys or breaker.policy.settings.log_keys else 0
        count, keys = breaker.sample_open_keys(limit) if breaker.sample_open_keys else (0, {})
        if cause is not None or count:
            named = {_text_of(key): each for key, each in keys.items()}
            reports.append(BreakerReport(breaker.policy.name, state, cause, count, named))
    return reports


def fleet_reports(store: object) -> Reports:
    """Return the reports of all live processes. This blocks."""
    records = shared_state(store, "overrides").read(COLLECTION, None, TIMEOUT).records
    return [BreakerReport.read(it) for each in records.values() for it in json.loads(each.text)]


def _text_of(key: object) -> str:
    try:
        return clean_text(str(key), _MAX_KEY_LENGTH)
    except Exception:  # A user's `__str__` must not stop the thread that applies overrides.
        return f"<{type(key).__name__}>"
