"""Steps that wait: for a signal, for a delay, or because they raised `Later`."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import seawall
from seawall import ConfigError
from seawall.stores.sqlite import SqliteStore
from seawall.testing import isolated_store
from seawall.work import RunConflict
from seawall.work.storage import runs
from seawall.work.workflow.events import SignalUnused
from tests.support.servers import until
from tests.work.workflow.shop import Shop, kinds


@pytest.fixture
def timed(tmp_path, clock):
    """A shop whose store has a manual clock."""
    with SqliteStore(str(tmp_path / "timed.db"), "seawall", clock) as store:
        yield Shop(store)


def its_signal(ctx):
    return ctx.signal


def test_each_signal_goes_to_one_step_in_order_whenever_it_came(shop):
    trip = shop.workflow()
    for name in ("one", "two", "three"):
        shop.step(name, signal="paid")
        shop.does[name] = its_signal
    trip.signal("r", "paid", 1)
    trip.signal("r", "paid", 2)
    run = shop.run(id="r")
    assert (run.status, run.record().awaiting) == ("waiting", ["paid"])

    run.signal("paid", 3)
    shop.work()

    assert run.record().results == {"one": 1, "two": 2, "three": 3}


def test_a_retry_and_the_undo_see_the_same_signal(shop):
    shop.workflow(retry=seawall.Retry("again", max_attempts=2, wait_duration=0))
    shop.step("confirm", signal="paid")
    shop.does["confirm"] = OSError()
    shop.trip.signal("r", "paid", "first")
    shop.trip.signal("r", "paid", "second")
    unused = []
    shop.trip.subscribe(lambda event: isinstance(event, SignalUnused) and unused.append(event))

    assert shop.run(id="r").status == "compensated"
    assert [ctx.signal for ctx in shop.contexts] == ["first"] * 3
    assert [(event.run_id, event.signal) for event in unused] == [("r", "paid")]


def test_a_timeout_gives_up_so_that_an_alternative_follows(timed, clock):
    timed.workflow()
    timed.step("void", instead_of=timed.step("confirm", signal="paid", timeout="1h"))
    run = timed.run()

    clock.advance("59m")
    timed.work()
    assert run.status == "waiting"
    clock.advance("1m")
    timed.work()

    assert (run.status, timed.calls) == ("completed", ["void"])


def test_a_signal_that_was_accepted_beats_the_timeout_that_is_being_written(shop, monkeypatch):
    shop.workflow()
    shop.step("confirm", signal="paid", timeout="1ms")
    run, append, raced = shop.trip.start(), runs.append_claimed, []

    def signal_first(appends):
        if not raced and any("expired" in (each.entries or "") for each in appends):
            raced.append(run.signal("paid", 5))
        return append(appends)

    monkeypatch.setattr(runs, "append_claimed", signal_first)
    with shop.worker():
        assert run.wait(60) == "completed"

    assert raced
    assert shop.context("confirm").signal == 5


def test_a_signal_starts_its_step_while_another_step_of_the_run_is_running(shop):
    shop.workflow()
    shop.step("slow", group="g")
    shop.step("confirm", group="g", signal="paid")
    shop.does.update(slow=shop.hang, confirm=lambda ctx: shop.gate.set())
    run = shop.trip.start()

    with shop.worker():
        until(lambda: shop.calls)
        run.signal("paid")
        assert run.wait(30) == "completed"


def test_signals_that_do_not_fit_into_one_read_all_arrive_in_order(shop):
    shop.workflow()
    for name in ("one", "two", "three"):
        shop.step(name, signal="part", timeout="1ms")
        shop.does[name] = lambda ctx: ctx.signal[0]
    for letter in "abc":
        shop.trip.signal("r", "part", letter * 600_000)

    assert shop.run(id="r").record().results == {"one": "a", "two": "b", "three": "c"}


@dataclass
class Payment:
    amount: Decimal


def test_signals_and_approvals_carry_typed_data(sql_store):
    order = seawall.Workflow("order", sql_store, signals={"paid": Payment, "limit": Decimal})
    order.step(name="confirm", signal="paid")(lambda ctx: str(ctx.signal.amount * 2))
    order.step(name="raise", approval="limit")(lambda ctx: str(ctx.signal * 2))
    run = order.start()
    run.signal("paid", Payment(Decimal("0.10")))
    run.approve("limit", data=Decimal("1.5"))
    with pytest.raises(RunConflict, match="with other data"):
        run.approve("limit", data=Decimal("9"))

    seawall.Worker(order).run_until_idle(timeout=60)

    assert run.record().results == {"confirm": "0.20", "raise": "3.0"}


@pytest.mark.parametrize("kind", ["fixed", "duration", "datetime"])
def test_a_delay_is_waited_for_in_the_store(timed, clock, kind):
    at = datetime.fromtimestamp(clock.wall() / 1e9, UTC) + timedelta(days=3)
    delay = {"fixed": "3d", "duration": lambda ctx: "3d", "datetime": lambda ctx: at}[kind]
    timed.workflow("first")
    timed.step("remind", delay=delay)
    run = timed.run()

    clock.advance("71h")
    timed.work()
    assert (run.status, timed.calls) == ("waiting", ["first"])
    clock.advance("61m")
    timed.work()

    assert run.status == "completed"


@pytest.mark.parametrize("past", [timedelta(days=-1), datetime(1960, 1, 1, tzinfo=UTC), 0])
def test_a_delay_that_has_passed_does_not_wait(timed, past):
    timed.workflow()
    timed.step("remind", delay=lambda ctx: past)

    assert timed.run().status == "completed"


@pytest.mark.parametrize("bad", [datetime(2999, 1, 1), "soon", None, float("nan")])
def test_a_delay_that_is_no_time_fails_its_step(timed, bad):
    timed.workflow("first")
    timed.step("remind", delay=lambda ctx: bad)

    assert "the delay of step 'remind' failed" in timed.run().record().errors[0]
    assert timed.calls == ["first", "undo first"]


@pytest.mark.parametrize("wait", [{"delay": "3d"}, {"signal": "paid"}], ids=["delay", "signal"])
@pytest.mark.parametrize("end", ["cancel", "deadline"])
def test_a_cancellation_or_the_deadline_ends_a_wait(timed, clock, wait, end):
    timed.workflow("first", deadline="1h")
    timed.step("second", **wait)
    run = timed.run()

    run.cancel() if end == "cancel" else clock.advance("1h")
    timed.work()

    assert (run.status, timed.calls) == ("compensated", ["first", "undo first"])


def test_the_deadline_of_a_parent_ends_the_wait_of_its_child(timed, clock):
    child = timed.workflow("pack", name="shipping")
    timed.step("send", signal="collected")
    timed.workflow("charge", deadline="1h").child(child)
    run = timed.trip.start()
    timed.work(child)

    clock.advance("1h")
    timed.work(child)

    assert (run.status, timed.calls[2:]) == ("compensated", ["undo pack", "undo charge"])
    assert "passed its deadline" in timed.context("undo pack").cause


def test_later_spends_no_attempt(timed, clock):
    timed.workflow("poll")
    timed.does["poll"] = seawall.Later("10s")
    run = timed.run()
    for wait, calls in [("9s", 1), ("1s", 2), ("10s", 3)]:
        clock.advance(wait)
        timed.work()
        assert len(timed.calls) == calls
    del timed.does["poll"]
    clock.advance("10s")
    timed.work()

    assert run.status == "completed"
    assert [ctx.attempt for ctx in timed.contexts] == [1] * 4
    assert len({ctx.key for ctx in timed.contexts}) == 1
    assert "step_failed" not in kinds(run)


def test_a_pivot_that_said_later_may_have_happened(timed, clock):
    timed.workflow("first")
    timed.step("capture", pivot=True, undo=False)
    timed.does["capture"] = seawall.Later("10s")
    run = timed.run()
    with pytest.raises(RunConflict, match="pivot"):
        run.cancel()

    timed.does["capture"] = ConnectionRefusedError()
    clock.advance("10s")
    timed.work()

    assert run.status == "needs_attention"


@pytest.mark.parametrize("reader", ["step", "when"])
def test_a_stored_value_that_does_not_fit_waits_for_a_deploy_and_then_for_a_person(reader):
    def declare(**types):
        shop.workflow("first", **types)
        shop.step("second", when=lambda ctx: reader == "step" or ctx.input)
        shop.does["second"] = lambda ctx: bool(ctx.input)
        return shop.trip

    with isolated_store() as store:
        shop = Shop(store)
        run = declare().start({"amount": "many"})
        store.advance("30m", declare(input=Payment))
        assert run.status == "running"
        store.advance("1h", shop.trip)
        assert run.status == "needs_attention"

        run.retry()
        store.advance(0, declare())
        assert run.status == "completed"


def nothing(ctx):
    pass


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda t: t.step(signal="a", approval="b")(nothing), "for both, use two steps"),
        (
            lambda t: t.step(signal="a")(nothing).alternative(name="b", approval="a")(nothing),
            "names a signal and an approval",
        ),
        (lambda t: t.step(delay="soon")(nothing), "delay is 'soon'"),
        (lambda t: t.step(each=[1, 2])(nothing), "each is"),
        (lambda t: t.step(max_running=2)(nothing), "there is none"),
        (lambda t: t.step(item=int)(nothing), "item is the type"),
        (lambda t: t.step(delay=lambda: 1)(nothing), "a duration, or a function"),
        (lambda t: t.step(each=nothing, pivot=True)(nothing), "cannot be a pivot"),
        (
            lambda t: t.step(each=nothing)(nothing).alternative(name="b", signal="a")(nothing),
            "cannot wait for a signal",
        ),
        (lambda t: t.child(nothing), "must be a Workflow"),
        (lambda t: t.child(t).undo(nothing), "undos of its own steps"),
        (lambda t: t.child(t, complete_by=1), "on its own workflow"),
        (lambda t: t.child(t, each=nothing).alternative(nothing), "have no alternative"),
        (lambda t: [t.child(t), t.child(t)], "give it name="),
        (lambda t: t.child(seawall.Workflow("b", seawall.connect("sqlite:///b"))), "same store"),
    ],
)
def test_mistakes_are_named(timed, declare, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # One case opens a second store by a relative path.
    with pytest.raises(ConfigError, match=message):
        declare(timed.workflow())


@pytest.mark.parametrize("added", [{"delay": 1}, {"signal": "paid"}, {"each": nothing}])
def test_adding_a_wait_or_a_fan_out_needs_a_new_version(timed, added):
    timed.workflow("first").start()
    timed.workflow()
    timed.step("first", **added)

    with pytest.raises(seawall.work.WorkflowChanged, match=rf"\[first\({next(iter(added))}"):
        timed.trip.start()


def test_a_test_that_lets_exactly_the_delay_pass_sees_the_step_run():
    with isolated_store() as store:
        shop = Shop(store)
        shop.workflow("first")
        shop.step("remind", delay="3d")
        run = shop.trip.start()

        store.advance("3d", shop.trip)

        assert run.status == "completed"
