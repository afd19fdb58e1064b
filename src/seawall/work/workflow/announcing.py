"""Turns entries that the store has accepted into events and log lines."""

from collections.abc import Sequence
from queue import SimpleQueue
from threading import Thread

from seawall.core.durations import SECOND
from seawall.core.events import workflow as events
from seawall.core.events.base import Emitter
from seawall.core.log import log, log_failure
from seawall.work.workflow.entries import APPROVAL, RUN, Entry

_MOST_WAITING = 10_000


class Announcer:
    """Calls a workflow's listeners in order, on a thread of its own, so they hold up no run."""

    def __init__(self, workflow: Emitter) -> None:
        self._workflow = workflow
        self._line: SimpleQueue[tuple[str, Sequence[Entry]] | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._dropping = False

    def tell(self, run_id: str, entries: Sequence[Entry]) -> None:
        workflow = self._workflow
        if self._thread is None:
            if not workflow._subscriptions:
                announce(workflow, run_id, entries)
                return
            thread = Thread(target=self._serve, name="seawall-events", daemon=True)
            thread.start()
            self._thread = thread
        full = self._line.qsize() >= _MOST_WAITING
        if not full:
            self._line.put((run_id, entries))
        elif not self._dropping:
            log.error("a listener of %s hangs or is slow, so events are dropped", workflow._title)
        self._dropping = full

    def close(self, seconds: float) -> None:
        if self._thread is not None:
            self._line.put(None)
            self._thread.join(seconds)

    def _serve(self) -> None:
        while (news := self._line.get()) is not None:
            try:
                announce(self._workflow, *news)
            except BaseException as error:  # A listener's sys.exit() would end this thread.
                log_failure(error, "a listener of %s failed", self._workflow._title)


def announce(workflow: Emitter, run_id: str, entries: Sequence[Entry]) -> None:
    """An error's text may hold a secret, so it goes into events and never into the log."""
    for entry in entries:
        if entry.about == RUN:
            _announce_run(workflow, run_id, entry)
        elif entry.about == APPROVAL:
            if entry.what == "requested" and not entry.data["answered"]:
                until = entry.data["until"]
                timeout = None if until is None else (until - entry.at) / SECOND
                approval = entry.data["approval"]
                workflow._emit(events.ApprovalRequested, run_id, entry.name, approval, timeout)
        elif entry.what == "succeeded":
            workflow._emit(events.StepSucceeded, run_id, entry.name, entry.about)
        elif entry.what in ("failed", "timed_out"):
            workflow._emit(events.StepFailed, run_id, entry.name, entry.about, entry.data["error"])
        elif entry.what in ("gave_up", "late"):
            how = "gave up" if entry.what == "gave_up" else "came back too late"
            log.warning(
                "%s, run %r: %s %r %s", workflow._title, run_id, entry.about, entry.name, how
            )
            if entry.what == "late":
                workflow._emit(events.StepLate, run_id, entry.name, entry.about)


def _announce_run(workflow: Emitter, run_id: str, entry: Entry) -> None:
    if entry.what == "completed":
        workflow._emit(events.RunCompleted, run_id)
    elif entry.what == "compensated":
        workflow._emit(events.RunCompensated, run_id)
    elif entry.what == "compensating":
        log.warning("%s, run %r: being undone", workflow._title, run_id)
        workflow._emit(events.RunCompensating, run_id, entry.data["cause"])
    elif entry.what == "needs_attention":
        log.error("%s, run %r: needs attention; see `seawall runs show`", workflow._title, run_id)
        workflow._emit(events.RunNeedsAttention, run_id, tuple(entry.data["errors"]))
    elif entry.what == "recovered":
        workflow._emit(events.RunRecovered, run_id, entry.data["reason"])
