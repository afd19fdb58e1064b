"""Turns entries that the store has accepted into events and log lines."""

from collections.abc import Sequence
from queue import SimpleQueue
from threading import Thread

from seawall.core.durations import SECOND
from seawall.core.events import Emitter
from seawall.core.log import log, log_failure
from seawall.work.workflow import events
from seawall.work.workflow.entries import APPROVAL, RUN, JournalEntry

_MAX_WAITING = 10_000


class EventDispatcher:
    """Calls a workflow's listeners in order, on a thread of its own, so they hold up no run."""

    def __init__(self, workflow: Emitter) -> None:
        self._workflow = workflow
        self._line: SimpleQueue[tuple[str, Sequence[JournalEntry]] | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._dropping = False

    def tell(self, run_id: str, entries: Sequence[JournalEntry]) -> None:
        workflow = self._workflow
        if self._thread is None:
            if not workflow.subscriptions:
                announce(workflow, run_id, entries)
                return
            thread = Thread(target=self._serve, name="seawall-events", daemon=True)
            thread.start()
            self._thread = thread
        full = self._line.qsize() >= _MAX_WAITING
        if not full:
            self._line.put((run_id, entries))
        elif not self._dropping:
            log.error("a listener of %s hangs or is slow, so events are dropped", workflow.title)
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
                log_failure(error, "a listener of %s failed", self._workflow.title)


def announce(workflow: Emitter, run_id: str, entries: Sequence[JournalEntry]) -> None:
    """An error's text may hold a secret, so it goes into events and never into the log."""
    for entry in entries:
        if entry.subject == RUN:
            _announce_run(workflow, run_id, entry)
        elif entry.subject == APPROVAL:
            if entry.event == "requested" and not entry.data["answered"]:
                until = entry.data["until"]
                timeout = None if until is None else (until - entry.at) / SECOND
                approval = entry.data["approval"]
                workflow.emit(events.ApprovalRequested, run_id, entry.name, approval, timeout)
        elif entry.event == "succeeded":
            workflow.emit(events.StepSucceeded, run_id, entry.name, entry.subject)
        elif entry.event in ("failed", "timed_out"):
            workflow.emit(events.StepFailed, run_id, entry.name, entry.subject, entry.data["error"])
        elif entry.event in ("gave_up", "late"):
            how = "gave up" if entry.event == "gave_up" else "came back too late"
            log.warning(
                "%s, run %r: %s %r %s", workflow.title, run_id, entry.subject, entry.name, how
            )
            if entry.event == "late":
                workflow.emit(events.StepLate, run_id, entry.name, entry.subject)


def _announce_run(workflow: Emitter, run_id: str, entry: JournalEntry) -> None:
    if entry.event == "completed":
        workflow.emit(events.RunCompleted, run_id)
    elif entry.event == "compensated":
        workflow.emit(events.RunCompensated, run_id)
    elif entry.event == "compensating":
        log.warning("%s, run %r: being undone", workflow.title, run_id)
        workflow.emit(events.RunCompensating, run_id, entry.data["cause"])
    elif entry.event == "needs_attention":
        log.error("%s, run %r: needs attention; see `seawall runs show`", workflow.title, run_id)
        workflow.emit(events.RunNeedsAttention, run_id, tuple(entry.data["errors"]))
    elif entry.event == "recovered":
        workflow.emit(events.RunRecovered, run_id, entry.data["reason"])
