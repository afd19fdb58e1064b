"""`EventDispatcher`: turns a run's new journal entries into events and log lines.

A worker has one for each workflow, and calls it after the database has accepted the entries. Users
receive the events with `workflow.subscribe`.

An error's text may hold a secret, so it goes into events and never into the log.
"""

import time
from collections.abc import Sequence
from typing import Any

from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.events import Emitter, Event
from seawall.core.log import log, log_failure
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.work import outcomes
from seawall.work.workflow import events
from seawall.work.workflow.entries import (
    APPROVAL,
    CHILDREN,
    ITEMS,
    RUN,
    SIGNAL,
    TIMER,
    JournalEntry,
)

_RECHECK_INTERVAL = 50 * MILLISECOND


class EventDispatcher:
    """Queues a workflow's events, and delivers them on a thread, so that no run waits for them."""

    def __init__(self, workflow: Emitter) -> None:
        self._workflow = workflow
        self._loop = BackgroundLoop("events", self._deliver)
        #: The events queued since the last delivery began.
        self._undelivered = 0

    def dispatch(self, run_id: str, entries: Sequence[JournalEntry], is_item: bool = False) -> None:
        """Log `entries` and queue their events. Any thread may call this, and it does not wait.

        An item's entries count for the steps of its run, `run_id`, and not for the run's status.
        """
        for entry in entries:
            if entry.subject == RUN:
                if not is_item or entry.event == "recovered":
                    self._on_run_entry(run_id, entry)
            elif entry.subject not in (APPROVAL, SIGNAL, TIMER, CHILDREN):
                self._on_step_entry(run_id, entry)
            elif entry.subject == SIGNAL and "late" in entry.data:
                self._on_unused_signal(run_id, entry.data["signal"])
            elif entry.subject == APPROVAL and entry.data.get("answered") is False:
                until, approval = entry.data["until"], entry.data["approval"]
                timeout = None if until is None else (until - entry.at) / SECOND
                self._queue(events.ApprovalRequested, run_id, entry.name, approval, timeout)

    def flush(self, deadline: float) -> None:
        """Wait for the queued events to be delivered, until `deadline` on `time.monotonic`."""
        while self._workflow.has_queued_events and time.monotonic() < deadline:
            time.sleep(0.001)
        self._loop.flush(0)

    def _on_run_entry(self, run_id: str, entry: JournalEntry) -> None:
        title = self._workflow.title
        for signal in entry.data.get("unused", ()):
            self._on_unused_signal(run_id, signal)
        if entry.event in ("completed", "compensated", "needs_attention"):
            outcomes.count("workflow", self._workflow.name, entry.event)
        if entry.event == "completed":
            self._queue(events.RunCompleted, run_id)
        elif entry.event == "compensated":
            self._queue(events.RunCompensated, run_id)
        elif entry.event == "compensating":
            log.warning("%s, run %r: being undone", title, run_id)
            self._queue(events.RunCompensating, run_id, entry.data["cause"])
        elif entry.event == "needs_attention":
            log.error("%s, run %r: needs attention; see `seawall runs show`", title, run_id)
            self._queue(events.RunNeedsAttention, run_id, tuple(entry.data["errors"]))
        elif entry.event == "recovered":
            self._queue(events.RunRecovered, run_id, entry.data["reason"])

    def _on_unused_signal(self, run_id: str, signal: str) -> None:
        log.warning("%s, run %r: no step takes the signal %r", self._workflow.title, run_id, signal)
        self._queue(events.SignalUnused, run_id, signal)

    def _on_step_entry(self, run_id: str, entry: JournalEntry) -> None:
        _, subject, event, name, _, data = entry
        if event == "succeeded":
            self._queue(events.StepSucceeded, run_id, name, subject)
        elif event in ("failed", "timed_out"):
            self._queue(events.StepFailed, run_id, name, subject, data["error"])
        elif event in ("gave_up", "late"):
            how = "gave up" if event == "gave_up" else "came back too late"
            kind = "list of" if subject == ITEMS else subject
            log.warning("%s, run %r: %s %r %s", self._workflow.title, run_id, kind, name, how)
            if event == "late":
                self._queue(events.StepLate, run_id, name, subject)

    def _queue(self, event_type: type[Event], *fields: Any) -> None:
        workflow = self._workflow
        if workflow.has_routine_listeners if event_type.routine else workflow.subscriptions:
            with workflow.lock:
                workflow.queue_event(event_type, *fields)
                self._undelivered += 1
            # `deliver_events` logs this too, but it is not called again while a listener hangs.
            if self._undelivered == workflow.max_queued_events:
                log.error(
                    "a listener of %s hangs or is slow, so events are dropped", workflow.title
                )
            self._loop.wake()

    def _deliver(self) -> int | None:
        self._undelivered = 0
        try:
            self._workflow.deliver_events()
        except BaseException as error:  # A listener's sys.exit() would end this thread.
            log_failure(error, "a listener of %s failed", self._workflow.title)
        # Another thread may be delivering the remaining events, and a listener's sys.exit() could
        # end that thread. So check again later, until the queue is empty.
        return _RECHECK_INTERVAL if self._workflow.has_queued_events else None
