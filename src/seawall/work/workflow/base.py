"""`BaseWorkflow`: the part of `Workflow` that a worker and the test helpers need.

It is separate so that those modules need not import `Workflow`, which imports them.
"""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Unpack

from seawall.core.durations import MILLISECOND, DurationLike, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration
from seawall.stores import leases
from seawall.stores.base import Store
from seawall.stores.sql import require_durable
from seawall.work.conversion import UNTYPED, Converter
from seawall.work.ids import NAME
from seawall.work.live_settings import Configurable
from seawall.work.schedules.schedule import Schedule
from seawall.work.storage.schema import SCHEMAS
from seawall.work.workflow.plan_version import PlanVersion
from seawall.work.workflow.settings import WorkflowKeywords, WorkflowSettings
from seawall.work.workflow.steps import Builder

_DEADLINE = Duration(MILLISECOND)


class BaseWorkflow(Configurable[WorkflowSettings]):
    """A workflow's name, store, settings, events and plan. `Workflow` adds the user's methods."""

    kind = "workflow"
    # A worker can advance a thousand runs at once, and queue several events for each.
    max_queued_events = 30_000

    def __init__(
        self,
        name: str,
        store: Store,
        *,
        input: Any = Any,
        signals: Mapping[str, Any] | None = None,
        **settings: Unpack[WorkflowKeywords],
    ) -> None:
        """`input` is the type of a run's input. `signals` has the type of each signal's data."""
        super().__init__(name)
        if ":" in NAME.check("a workflow's name", name):
            raise ConfigError(f"{self.title}: the name must not contain a colon")
        self.store = require_durable(store, self.title)
        self.store.register_schemas(*SCHEMAS, leases.SCHEMA)
        self.settings = WorkflowSettings.build(self.title, settings)
        self.schedules: dict[str, Schedule] = {}
        self._builder = Builder(self.title, self.settings, self)
        if not isinstance(signals, Mapping | None):
            raise ConfigError(f"{self.title}: signals must be a dict of names and their types")
        self.input_converter = UNTYPED if input is Any else Converter(input)
        self._signal_converters = {name: Converter(it) for name, it in (signals or {}).items()}
        self.follow_configuration(self.settings)

    def on_settings_changed(self) -> None:
        self._builder.apply_settings(self.settings)
        if (version := vars(self).get("plan_version")) is not None:
            version.row = version.row._replace(retention=nanos(self.settings.retention))

    def signal_converter(self, name: str) -> Converter:
        """Return the converter of the data of the signal or approval `name`."""
        return self._signal_converters.get(name, UNTYPED)

    @cached_property
    def plan_version(self) -> PlanVersion:
        """The declared steps and their version. After the first use, no step can be added."""
        version, retention = self.settings.version, nanos(self.settings.retention)
        plan = self._builder.plan
        if unknown := [
            name for name in self._signal_converters if name not in plan.signal_of.values()
        ]:
            raise ConfigError(f"{self.title}: signals has {unknown[0]!r}, but no step waits for it")
        return PlanVersion(self.store, self.name, version, plan, retention)

    def start_data(self, input: Any, deadline: DurationLike | None = None) -> dict[str, Any]:
        """Return the data of `started`, the first entry of a run's journal (see `entries.py`)."""
        data = {
            "input": self.input_converter.dump(input, f"{self.title}: the input"),
            # The run's idempotency keys are derived from this.
            "nonce": os.urandom(16).hex(),
            # How long a running attempt may continue after the run is cancelled.
            "grace": nanos(self.settings.lease),
        }
        limit = (
            self.settings.deadline if deadline is None else _DEADLINE.check("deadline", deadline)
        )
        if limit is not None:
            data["deadline"] = nanos(limit)
        return data
