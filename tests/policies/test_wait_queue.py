import asyncio

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.waits import Park
from seawall.policies.wait_queue import Waiter, WaitQueue


def queue_of(*waiters):
    queue = WaitQueue()
    for waiter in waiters:
        queue.join(waiter)
    return queue


def waiter_on_a_closed_loop():
    waiter = Waiter()
    asyncio.run(Park(SYSTEM_CLOCK, waiter, SYSTEM_CLOCK.now()).wait())
    return waiter


def test_tickets_are_granted_in_order_of_arrival_to_those_who_still_wait():
    waiters = [Waiter() for _ in range(3)]
    queue = queue_of(*waiters)

    assert queue.leave(waiters[1]) is None
    assert [queue.grant(ticket) for ticket in "abc"] == [True, True, False]
    assert [queue.leave(each) for each in waiters] == ["a", None, "b"]
    assert [each.is_set for each in waiters] == [True, False, True]


def test_a_ticket_skips_a_task_whose_loop_has_closed():
    dead, alive = waiter_on_a_closed_loop(), Waiter()
    queue = queue_of(dead, alive, waiter_on_a_closed_loop())

    assert (queue.grant("a"), queue.grant("b")) == (True, False)
    assert (dead.ticket, alive.ticket, len(queue)) == (None, "a", 0)


def test_waking_the_first_skips_a_closed_loop_and_keeps_the_woken_waiter_first():
    first, second = Waiter(), Waiter()
    queue = queue_of(waiter_on_a_closed_loop(), first, second)

    assert queue.wake_first() is queue.first() is first
    assert (first.is_set, second.is_set, len(queue)) == (True, False, 2)
    first.reset()
    assert not first.is_set
