"""`Waits`: the signals, approvals and delays that a workflow run waits for.

It is a part of the run's `RunState`, and is computed from the journal.

An approval is a signal that says yes or no. Each signal goes to one step: the one that has waited
longest for it, or else the next one that asks.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seawall.work.workflow.entries import SIGNAL, TIMER, EntryEvent, JournalEntry, Subject


class Signal(NamedTuple):
    """What ends a wait. `event` is `received`, `granted`, `refused` or `expired`."""

    event: EntryEvent
    by: str | None
    data: Any

    @property
    def lets_step_run(self) -> bool:
        """False for a refusal and for a timeout."""
        return self.event in ("received", "granted")


@dataclass(slots=True)
class Wait:
    """A step's wait for the signal or approval `signal`, as `subject` says."""

    subject: Subject
    signal: str
    until: int | None
    answer: Signal | None = None

    def is_open(self, now: int) -> bool:
        """Whether the step still takes an answer at the time `now`."""
        return self.answer is None and (not self.until or self.until > now)


@dataclass(slots=True)
class Waits:
    """The waits of one run, and the signals that no step has taken."""

    #: By the name of the step that waits, oldest first.
    requests: dict[str, Wait] = field(default_factory=dict)
    #: By the signal's name, oldest first. No list is empty.
    kept: dict[str, list[Signal]] = field(default_factory=dict)
    #: By the name of the step: when its delay ends, or `None` once it has.
    timers: dict[str, int | None] = field(default_factory=dict)

    @property
    def awaited(self) -> list[str]:
        """The signals and approvals that steps wait for."""
        return [each.signal for each in self.requests.values() if each.answer is None]

    @property
    def is_waiting(self) -> bool:
        """Whether a step waits for a signal, an approval or the end of its delay."""
        return bool(self.awaited) or any(until is not None for until in self.timers.values())

    def unused_signals(self) -> list[str]:
        """Return the name of each signal or refusal that came in time, and that no step took."""
        kept = self.kept.items()
        return [name for name, signals in kept for each in signals if each.event != "granted"]

    def data_for(self, name: str) -> Any:
        """Return the data of the signal that the step `name` took, if any."""
        wait = self.requests.get(name)
        return None if wait is None or wait.answer is None else wait.answer.data

    def apply(self, entry: JournalEntry) -> None:
        """Update the waits with an entry about a signal, an approval or a timer."""
        data, name = entry.data, entry.name
        if entry.subject == TIMER:
            self.timers[name or ""] = data.get("until")
            return
        signal = data["signal"] if entry.subject == SIGNAL else data["approval"]
        answer = Signal(entry.event, entry.by, data.get("data"))
        if entry.event == "requested":
            self.requests[name or ""] = Wait(
                entry.subject, signal, data.get("until"), self._take(signal)
            )
        elif name is not None:
            self.requests[name].answer = answer
        elif "late" not in data:
            self._offer(signal, answer)

    def _offer(self, signal: str, answer: Signal) -> None:
        """Give a signal to the step that has waited longest for it, or keep it for a later step."""
        for wait in self.requests.values():
            # An approval's entry names the steps that it answers, so one with no name is early.
            if wait.subject == SIGNAL and wait.signal == signal and wait.answer is None:
                wait.answer = answer
                return
        self.kept.setdefault(signal, []).append(answer)

    def _take(self, signal: str) -> Signal | None:
        """Remove and return the oldest kept signal of this name, if there is one."""
        if signal not in self.kept:
            return None
        first, *rest = self.kept.pop(signal)
        if rest:
            self.kept[signal] = rest
        return first
