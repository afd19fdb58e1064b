"""A workflow's events reach its listeners in order, and a listener delays no run."""

import threading
import time

import seawall
from seawall import events
from seawall.core.durations import MILLISECOND
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.work.workflow.dispatcher import EventDispatcher
from seawall.work.workflow.entries import RUN, JournalEntry
from tests.support.calls import Script, eventually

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
        assert ("so events are dropped" in caplog.text) is (number > 5)
        dispatcher.dispatch(str(number), COMPLETED)
    assert caplog.text.count("so events are dropped") == 1
    go_on.set()
    dispatcher.flush(time.monotonic() + 60)

    assert received == [0, 16, 17, 18, 19, 20]


def test_a_stopping_worker_waits_only_so_long_for_a_listener(tmp_path):
    workflow, received, entered, go_on = blocked_workflow(tmp_path)
    dispatcher = EventDispatcher(workflow)
    dispatcher.dispatch("0", COMPLETED * 2)
    assert entered.wait(60)

    dispatcher.flush(time.monotonic())

    assert received == []
    go_on.set()


def test_the_thread_ends_when_all_is_delivered_even_after_a_listener_has_exited(tmp_path, caplog):
    workflow, threads = blocked_workflow(tmp_path)[0], []
    workflow.subscribe(lambda _: threads.append(threading.current_thread()), events.RunRecovered)
    workflow.subscribe(Script(SystemExit(), None), events.RunRecovered)
    dispatcher = EventDispatcher(workflow)

    dispatcher.dispatch(
        "0", [JournalEntry(0, RUN, "recovered", None, None, {"reason": ""})] * 2, True
    )
    dispatcher.flush(time.monotonic() + 60)

    assert eventually(lambda: len(threads) == 2)
    assert "a listener of workflow 'w' failed" in caplog.text
    threads[0].join(2)
    assert not threads[0].is_alive()


def test_an_event_that_nobody_listens_to_starts_no_thread(tmp_path, monkeypatch):
    workflow = seawall.Workflow("w", seawall.connect(tmp_path / "store.db"))
    monkeypatch.setattr(BackgroundLoop, "wake", wake := Script(None))
    undone = [JournalEntry(0, RUN, "compensated", None, None, {})]
    succeeded = [JournalEntry(0, "step", "succeeded", "pay", None, {})]
    dispatcher = EventDispatcher(workflow)

    dispatcher.dispatch("0", undone)
    workflow.subscribe(print, events.RunCompensated)
    dispatcher.dispatch("0", COMPLETED + succeeded)

    assert (wake.calls, workflow.has_queued_events) == (0, False)


def test_30000_events_wait_for_a_listener(tmp_path, monkeypatch, caplog):
    workflow, *_ = blocked_workflow(tmp_path)
    monkeypatch.setattr(BackgroundLoop, "wake", Script(None))
    dispatcher = EventDispatcher(workflow)

    dispatcher.dispatch("0", COMPLETED * 29_999)
    assert caplog.messages == []
    dispatcher.dispatch("0", COMPLETED)

    assert caplog.messages == ["a listener of workflow 'w' hangs or is slow, so events are dropped"]


def test_events_that_another_thread_is_delivering_are_checked_on_every_50_ms(tmp_path, monkeypatch):
    workflow, _, entered, go_on = blocked_workflow(tmp_path)
    loops = []
    monkeypatch.setattr(BackgroundLoop, "wake", lambda loop: loops.append(loop))
    EventDispatcher(workflow).dispatch("0", COMPLETED * 2)
    other = threading.Thread(target=workflow.deliver_events)
    other.start()
    assert entered.wait(60)

    assert loops[0]._work() == 50 * MILLISECOND
    go_on.set(), other.join()
    assert loops[0]._work() is None
