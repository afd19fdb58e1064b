"""A pivot with no undo, against real clients: its run is undone only if it cannot have happened."""

import asyncio
from contextlib import ExitStack

import pytest

import seawall
from tests.support import faulty_grpc
from tests.support.clients import CLIENTS, with_async_httpx
from tests.support.faulty_grpc import GRPC_CLIENTS, FaultyGrpcServer
from tests.support.faulty_server import LOST_REPLIES, NEVER_SENT, REDIRECTS, FaultyServer
from tests.work.execution.subjects import attempts

UNDONE, IN_DOUBT = "compensated", "needs_attention"

HTTP = {
    **dict.fromkeys([*LOST_REPLIES, 408, 409, 500, 502, 503, 504], IN_DOUBT),
    **dict.fromkeys([*NEVER_SENT, 400, 402, 403, 404, 422], UNDONE),
}
GRPC = {
    **dict.fromkeys([*faulty_grpc.LOST_REPLIES, "INTERNAL", "UNAVAILABLE", "UNKNOWN"], IN_DOUBT),
    **dict.fromkeys(["refused", "INVALID_ARGUMENT", "NOT_FOUND", "PERMISSION_DENIED"], UNDONE),
}


def statuses(store, pay, cases, tries=1):
    """The status in which each case ends, when `pay(ctx)` gets it as its input."""
    order, released = seawall.Workflow("order", store), []
    order.step(name="reserve")(lambda ctx: None).undo(lambda ctx: released.append(ctx.run_id))
    order.step(name="pay", pivot=True, retry=attempts(tries))(pay)
    runs = {case: order.start(case) for case in cases}
    seawall.Worker(order).run_until_idle(timeout=100)
    assert sorted(released) == sorted(run.id for run in runs.values() if run.status == UNDONE)
    return {case: str(run.status) for case, run in runs.items()}


@pytest.mark.parametrize("name", [*CLIENTS, *GRPC_CLIENTS])
def test_every_client_and_every_fault(store, name):
    kind, expected = (FaultyServer, HTTP) if name in CLIENTS else (FaultyGrpcServer, GRPC)
    if name in CLIENTS and name != "boto3":  # It follows no redirect of this kind.
        expected = expected | dict.fromkeys(REDIRECTS, IN_DOUBT)
    if name == "grpc.aio":  # Its error is the same as that of a server whose own call was rejected.
        expected = expected | {"refused": IN_DOUBT}
    client = (CLIENTS | GRPC_CLIENTS)[name]

    with ExitStack() as stack:
        servers = {fault: stack.enter_context(kind(fault)) for fault in expected}
        found = statuses(store, lambda ctx: client(servers[ctx.input]), expected)

    assert found == expected
    assert not any(servers[fault].received for fault in NEVER_SENT if fault in servers)


def test_one_doubtful_call_in_a_task_group_is_enough(store):
    expected = {
        "refused,402": UNDONE,
        "timeout before the reply": IN_DOUBT,
        "closed in the body,402": IN_DOUBT,
    }

    async def pay(ctx):
        async def call(fault):
            with FaultyServer(int(fault) if fault.isdigit() else fault) as server:
                await with_async_httpx("httpx", server)

        async def fail(error):
            raise error

        # The group gets every error, whichever call ends first.
        errors = await asyncio.gather(*map(call, ctx.input.split(",")), return_exceptions=True)
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    assert statuses(store, pay, expected) == expected


def test_what_the_step_does_around_its_calls(store, mode):
    guard = seawall.CircuitBreaker("payments")

    def post(fault):
        with FaultyServer(fault) as server:
            return CLIENTS["requests"](server)

    def decline():
        raise seawall.PermanentError("declined")

    def decline_after(fault):
        try:
            post(fault)
        except OSError:
            decline()

    def refuse():
        raise seawall.BulkheadFull(retry_after=0.001)

    # The attempts of each case, of which the last one repeats.
    cases = {
        "a bug after the call": (IN_DOUBT, lambda: (post(200), {}["id"])),
        "charged, then a receipt fails": (IN_DOUBT, lambda: (guard(post)(200), post("refused"))),
        "charged, then a 404": (IN_DOUBT, lambda: (guard(post)(200), post(404))),
        "charged, then refused": (
            IN_DOUBT,
            lambda: (guard(post)(200), refuse()),
            lambda: post(402),
        ),
        "lost, then down": (IN_DOUBT, lambda: post("reset in the body"), lambda: post("refused")),
        "lost, then a 401": (IN_DOUBT, lambda: post("reset in the body"), lambda: post(401)),
        "lost, and called permanent": (IN_DOUBT, lambda: decline_after("reset in the body")),
        "a result that is not JSON": (IN_DOUBT, lambda: post(200)),
        "lost, then declined": (UNDONE, lambda: post("reset in the body"), decline),
        "a 402, called permanent": (UNDONE, lambda: decline_after(402)),
        "refused, then down": (UNDONE, refuse, lambda: post("refused")),
    }
    left = {name: list(case[1:]) for name, case in cases.items()}

    def pay(ctx):
        calls = left[ctx.input]
        return (calls.pop(0) if len(calls) > 1 else calls[0])()

    found = statuses(store, mode.function(pay), cases, tries=2)

    assert found == {name: case[0] for name, case in cases.items()}
