"""A workflow's events reach its listeners in order, and a listener delays no run."""

import threading
import time

import seawall
from seawall import events
from seawall.work.workflow.dispatcher import EventDispatcher
from seawall.work.workflow.entries import RUN, JournalEntry

COMPLETED = [JournalEntry(0, RUN, "completed", None, None, {})]


def blocked_workflow(tmp_path):
    """Returns a workflow, the runs that its listener got, and the listener's two signals."""
    workflow = seawall.Workflow("w", seawall.connect(f"sqlite:///{tmp_path}/store.db"))
    received, entered, go_on = [], threading.Event(), threading.Event()

    def listener(event):
        entered.set()
        go_on.wait(60)
        received.append(int(event.run_id))

    workflow.subscribe(listener, events.RunCompleted)
    return workflow, received, entered, go_on


def test_a_burst_behind_a_blocked_listener_arrives_whole_and_in_order(tmp_path):
    workflow, received, _, go_on = blocked_workflow(tmp_path)
    dispatcher = EventDispatcher(workflow)

    for number in range(3000):
        dispatcher.dispatch(str(number), COMPLETED)
    assert received == []
    go_on.set()
    dispatcher.flush(time.monotonic() + 60)

    assert received == list(range(3000))


def test_a_listener_that_hangs_loses_the_oldest_events_and_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(seawall.Workflow, "max_queued_events", 5)
    workflow, received, entered, go_on = blocked_workflow(tmp_path)
    dispatcher = EventDispatcher(workflow)
    dispatcher.dispatch("0", COMPLETED)
    assert entered.wait(60)

    for number in range(1, 21):
        dispatcher.dispatch(str(number), COMPLETED)
    assert caplog.text.count("so events are dropped") == 1
    go_on.set()
    dispatcher.flush(time.monotonic() + 60)

    assert received == [0, 16, 17, 18, 19, 20]
