"""The line that an operator reads for each kind of journal entry."""

from types import SimpleNamespace

import pytest

from seawall.work.workflow.entries import JournalEntry
from seawall.work.workflow.timeline import in_words

AT = 10**9
IN_2S = AT + 2_000_400_000
PARENT = {"step": "ship", "id": "o-1", "workflow": "order"}
OK, PAID = {"approval": "ok"}, {"signal": "paid"}
# The child with the number n has the index 2n from n = 10 on, and else n.
STATE = SimpleNamespace(
    children={
        "pay": SimpleNamespace(
            started=[SimpleNamespace(index=n if n < 10 else 2 * n) for n in range(20)]
        )
    },
    child_id=lambda name, number: f"{name}-{number}",
)

# An entry's subject, event and writer; its data; its line.
LINES = [
    ("run started", {}, "started"),
    ("run started ann", {"delay": 2 * AT}, "started by ann, to begin in 2s"),
    ("run started", {"parent": PARENT}, "started by the step ship of run o-1 of order"),
    ("run cancelled ann", {"reason": "fraud"}, "cancelled by ann: fraud"),
    ("run cancelled ann", {"cause": "x"}, "cancelled, because x"),
    ("run retried", {"reason": None}, "retried"),
    ("run compensating", {"cause": "x"}, "undoing, because x"),
    ("run completed w", {}, "completed"),
    ("run compensated w", {"unused": ["a", "b"]}, "compensated; no step took the signals: a, b"),
    ("run needs_attention", {"errors": ["x", "y"]}, "needs attention: x; y"),
    ("run recovered", {"reason": "x"}, "taken back by the supervisor: x"),
    ("run recovered", {"stand_in": True}, "taken back by a stand-in for the supervisor"),
    ("run told", {"command": "undo"}, "told by its parent to undo"),
    ("run reported", {"status": "running"}, "told its parent that it is running"),
    ("run reported", {"past_pivot": True}, "told its parent that it is past its pivot"),
    ("run reported", {"status": "compensated"}, "told its parent that it is undone"),
    ("timer started", {"until": IN_2S}, "pay waits for 2s"),
    ("timer fired", {}, "pay has waited"),
    ("approval requested", {**OK, "answered": False}, "pay asks for approval ok"),
    (
        "approval requested",
        {**OK, "answered": True},
        "pay needs approval ok, which is answered already",
    ),
    ("approval expired", OK, "approval ok expired"),
    ("approval granted", OK, "approval ok granted"),
    (
        "approval refused ann",
        {**OK, "data": "é", "reason": "x"},
        'approval ok refused by ann with "é": x',
    ),
    (
        "signal requested",
        {**PAID, "answered": False, "until": IN_2S},
        "pay waits for signal paid, for up to 2s",
    ),
    (
        "signal requested",
        {**PAID, "answered": True},
        "pay needs signal paid, which has come already",
    ),
    ("signal expired", PAID, "signal paid did not come in time"),
    ("signal received", PAID, "signal paid received"),
    (
        "signal received ann",
        {**PAID, "late": True, "data": 0},
        "signal paid received too late from ann: 0",
    ),
    ("step started w", {"attempt": 2}, "pay started, attempt 2, on w"),
    ("step succeeded", {"result": None}, "pay succeeded"),
    ("step succeeded", {"result": "x" * 118}, f'pay succeeded: "{"x" * 118}"'),
    ("step succeeded", {"result": "x" * 119}, f'pay succeeded: "{"x" * 119}...'),
    ("undo failed", {"error": "x"}, "undo of pay failed: x"),
    ("step extended", {}, "pay started late, and keeps its full time"),
    ("step lost", {}, "pay was cut off"),
    ("step interrupted", {}, "pay was handed back by a worker that stopped"),
    ("step postponed", {"until": IN_2S, "error": "x"}, "pay was refused, and waits 2s: x"),
    ("step postponed", {"until": IN_2S, "later": True}, "pay asked to come back in 2s"),
    ("step retrying", {"until": IN_2S}, "pay is tried again in 2s"),
    ("step retrying", {"until": AT}, "pay is tried again"),
    ("step late", {"result": 1}, "pay came back too late: 1"),
    ("step late", {"leftover": True}, "pay had left a call running, which has ended"),
    ("step gave_up", {}, "pay gave up"),
    ("condition succeeded", {"result": True}, "pay is needed"),
    ("condition succeeded", {"result": False}, "pay is skipped"),
    ("condition failed", {"error": "x"}, "condition of pay failed: x"),
    ("delay succeeded", {"result": {"after": 1}}, "delay of pay succeeded"),
    ("items succeeded", {"result": [1, 2]}, "list of pay has 2 inputs"),
    ("items timed_out", {}, "list of pay timed out"),
    ("children succeeded", {}, "pay succeeded"),
    ("children started", {"numbers": [3]}, "pay started item 3"),
    ("children started", {"numbers": [1, 0]}, "pay started items 0, 1"),
    ("children started", {"numbers": [2, 3, 4]}, "pay started items 2 to 4"),
    ("children started", {"numbers": [1, 2, 3, 4, 10]}, "pay started items 1, 2, 3, 4, 20"),
    (
        "children started",
        {"numbers": [1, 2, 3, 4, 5, 7]},
        "pay started items 1, 2, 3, 4, 5 and 1 more",
    ),
    ("children told", {"numbers": [], "command": "undo"}, "pay told nobody to undo"),
    ("children told", {"numbers": [1], "command": "retry"}, "pay told item 1 to retry"),
    (
        "children reported",
        {"number": 1, "status": "completed", "result": 7},
        "pay: item 1 completed: 7",
    ),
    (
        "children reported",
        {"number": 1, "status": "needs_attention", "errors": ["x", "y"]},
        "pay: item 1 needs attention: x; y",
    ),
]


def line(words, data, name="pay", noun="item"):
    subject, event, by, *_ = (*words.split(), None)
    return in_words(JournalEntry(AT, subject, event, name, by, data), STATE, {"pay": noun}, {"pay"})


@pytest.mark.parametrize(("words", "data", "text"), LINES, ids=[words for words, *_ in LINES])
def test_an_entry_in_words(words, data, text):
    assert line(words, data) == text


def test_an_answer_that_no_step_waits_for_yet():
    assert line("approval granted", OK, name=None) == "approval ok granted in advance"


def test_child_runs_are_named_or_counted():
    def started(*numbers):
        return line("children started", {"numbers": numbers}, noun="ship")

    assert started(3) == "pay started run pay-3 of ship"
    assert started(3, 4) == "pay started 2 runs of ship"
