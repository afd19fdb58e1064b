"""Copies the thread-local state of Celery and Django to the thread that runs a call.

Without its request, a Celery task's `self.retry()` sends no message, and the task is lost. Without
Django's active time zone and language, a result is computed for the wrong user.

`offload.py` calls `carry` whenever a policy, such as a time limiter, moves a call to another
thread.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

# Each of these modules has an `_active`, whose `value` is what `activate` has set.
_DJANGO_MODULES = ("django.utils.timezone", "django.utils.translation.trans_real")


def carry(call: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap `call` so that it sees this thread's state, on whichever thread it runs."""
    if "django" in sys.modules:
        for name in _DJANGO_MODULES:
            active = getattr(sys.modules.get(name), "_active", None)
            if (value := getattr(active, "value", None)) is not None:
                call = partial(_with_value, active, value, call)
    tasks = getattr(sys.modules.get("celery._state"), "_task_stack", None)
    if tasks is not None and (task := tasks.top) is not None:
        call = partial(_with_pushed, task.request_stack, task.request, call)
        call = partial(_with_pushed, tasks, task, call)
    return call


def _with_value(local: Any, value: object, call: Callable[[], Any]) -> Any:
    local.value = value
    try:
        return call()
    finally:
        if hasattr(local, "value"):
            del local.value


def _with_pushed(stack: Any, value: object, call: Callable[[], Any]) -> Any:
    stack.push(value)
    try:
        return call()
    finally:
        stack.pop()
