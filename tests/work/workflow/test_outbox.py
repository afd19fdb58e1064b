"""What a parent gives and tells its children, and what it knows of them, with no worker."""

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.work.workflow import child_decider, outbox
from seawall.work.workflow.state import JournalDraft, RunState
from tests.work.workflow.shop import Shop

NONCE = "ab" * 16
INHERITED = {"metadata": {"trace": "1"}, "scheduled_for": 5, "tz": "Asia/Tokyo"}


class Parent:
    """The run `p`. Its step `ship` has started five child runs, and `pay` five items."""

    def __init__(self, store):
        shop = Shop(store)
        self.child = shop.workflow("pack", name="shipping", lease="7s", deadline="1h")
        shop.workflow().child(self.child, name="ship", each=lambda ctx: ctx.input)
        shop.step("pay", each=lambda ctx: ctx.input)
        self.plan, self.state = shop.trip.plan_version.plan, RunState()
        self.draft = draft = JournalDraft(self.state, 0, "worker")
        draft.write("run", "started", input=None, nonce=NONCE, grace=3 * SECOND, **INHERITED)
        for name in ("ship", "pay"):
            draft.write("items", "started", name, attempt=1, due=SECOND)
            draft.write("items", "succeeded", name, result=list("abcde"))
            draft.write("children", "started", name, numbers=list(range(5)))
        self.items = self.state.children["pay"]

    def collect(self):
        return outbox.collect(self.plan, "trip", "p", self.draft)

    def hear(self, number, status, step="pay", **data):
        self.draft.write("children", "reported", step, number=number, status=status, **data)

    def describe(self, step, *numbers):
        return child_decider.describe(self.state, step, self.plan.child_specs[step], numbers)


@pytest.fixture
def parent(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield Parent(store)


def test_a_child_run_has_the_limits_of_its_own_workflow_and_the_trace_of_its_parent(parent):
    child = parent.collect().children[1]

    # Unfinished runs depend on how the id and the nonce are derived.
    assert child[:2] == ("shipping", "ship-8b7bdbc892ac59ecb9b0-00001")
    link = {"workflow": "trip", "id": "p", "step": "ship", "number": 1, "index": 1}
    assert child.start == {
        "input": "b",
        "nonce": "c5cd5516fc55542891b3b97993d8a3ec",
        "grace": 7 * SECOND,
        "deadline": 3600 * SECOND,
        "parent": {**link, "depth": 1, "item": False},
        **INHERITED,
    }


def test_an_item_has_the_grace_period_and_the_depth_of_its_parent(parent):
    item = parent.collect().children[6]

    assert (item.workflow, item.task) == ("trip", parent.plan.task)
    assert (item.start["grace"], item.start["metadata"]) == (3 * SECOND, {"trace": "1"})
    link = {"workflow": "trip", "id": "p", "step": "pay", "number": 1, "index": 1, "depth": 0}
    assert item.start["parent"] == {**link, "item": True, "nonce": NONCE, "past_pivot": False}


def test_the_id_of_a_child_has_only_the_start_of_a_long_step_name(parent):
    one, other = (parent.state.child_id("x" * 100 + end, 0) for end in "ab")

    assert one != other
    assert one.split("-")[0] == "x" * 100


@pytest.mark.parametrize(("step", "target"), [("ship", "shipping"), ("pay", "trip")])
@pytest.mark.parametrize(
    ("command", "more"),
    [("undo", {"cause": "cancelled by worker"}), ("retry", {}), ("resolve", {"result": 7})],
)
def test_a_command_carries_only_what_the_child_needs(parent, step, target, command, more):
    parent.draft.write("run", "cancelled")
    parent.draft.write("children", "told", step, command=command, numbers=[3], result=7)

    [(workflow, run_id, message)] = parent.collect().messages

    assert (workflow, run_id) == (target, parent.state.child_id(step, 3))
    assert message[:3] == ("command", command, {"command": command, "number": 9, **more})


def test_a_report_is_sent_once_and_has_only_the_first_errors(parent):
    child, draft = parent.collect().children[1], JournalDraft(RunState(), 0, "worker")
    draft.write("run", "started", **child.start)
    draft.write("run", "needs_attention", errors=list("1234567"))

    child_decider.report(draft), child_decider.report(draft)

    sent = outbox.collect(parent.child.plan_version.plan, child.workflow, child.id, draft)
    [(workflow, run_id, message)] = sent.messages
    assert (workflow, run_id, *message[:2]) == ("trip", "p", "report", "ship")
    assert message.data == {
        "number": 1,
        "status": "needs_attention",
        "seen": 0,
        "errors": [*"12345"],
    }


@pytest.mark.parametrize(
    ("before", "command", "after"),
    [
        ("needs_attention", "retry", "running"),
        ("needs_attention", "resolve", "running"),
        ("running", "undo", "running"),  # It may be past its pivot by now.
        ("completed", "undo", "compensating"),
        ("stuck_compensating", "retry", "compensating"),
    ],
)
def test_the_status_of_a_child_until_it_answers_a_command(parent, before, command, after):
    parent.hear(0, before)

    parent.draft.write("children", "told", "pay", command=command, numbers=[0])

    assert (parent.items.started[0].status, parent.items.active) == (after, 5)
    assert parent.items.has_failed is (after == "compensating")


@pytest.mark.parametrize(("command", "status"), [("retry", "pending"), ("resolve", "completed")])
def test_each_input_is_counted_once_after_a_repair(parent, command, status):
    for number, reported in enumerate(["compensated", "needs_attention", "stuck_compensating"]):
        parent.hear(number, reported)
    others = {"running": 2, "needs_attention": 2}
    assert parent.items.counts() == {**others, "compensated": 1}

    parent.items.repair(command, "by hand", is_undoing=False)

    assert parent.items.counts() == {**others, status: 1}


def test_an_error_describes_only_the_first_children_and_is_bounded(parent):
    parent.hear(0, "compensated", errors=["no", "never"])
    parent.hear(1, "stuck_compensating", errors=["x" * 3000])
    parent.hear(2, "completed", past_pivot=True)
    parent.hear(1, "needs_attention", "ship", errors=["lost"])
    three = (
        f"step 'pay': item 0 failed: no; never; item 1 needs attention: {'x' * 2000}; "
        "item 2 is past its pivot, and cannot be undone"
    )

    assert parent.describe("pay", 2, 1, 0) == three
    assert parent.describe("pay", 4, 3, 2, 1, 0) == f"{three}; and 2 more"
    assert parent.describe("ship", 1) == (
        "step 'ship': run 'ship-8b7bdbc892ac59ecb9b0-00001' of 'shipping' needs attention: lost"
    )
