"""Lets gevent patch the standard library after seawall is imported, as `gunicorn --preload` does.

After the patch, seawall's threads are greenlets. A greenlet that waits on a lock or a queue from
before the patch would block all the others, including the one that it waits for. So `adapt`
replaces those in seawall's own modules and objects. `seawall.gevent_plugin` calls it.
"""

import gc
import queue
import sys
import threading
import traceback
from _queue import SimpleQueue as NativeQueue
from _thread import LockType as NativeLock
from _thread import RLock as NativeRLock
from collections import deque
from collections.abc import Callable, Iterator
from types import MemberDescriptorType
from typing import Any

from seawall.core.fork import fork_aware_instances
from seawall.core.introspection import class_names

_CONTAINERS = (dict, list, tuple, set, deque)


class ThreadOwner:
    """The base of a pool or a loop, whose threads may have started before the patch."""

    def end_native_threads(self) -> Callable[[], object] | None:
        """Stop using the current threads. Returns a function that restarts the work, if any."""
        raise NotImplementedError


def after_fork_completes(start: Callable[[], object]) -> None:
    """Call `start`, which starts threads or opens sockets, from a hook in a forked child.

    Under gevent it runs later, on a greenlet. Until then, the child shares its parent's event loop,
    or has yet to be patched.
    """
    gevent: Any = sys.modules.get("gevent")
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None and monkey.is_module_patched("threading"):
        gevent.spawn(start)
    elif monkey is not None and _is_forking_gevent_worker():
        events = __import__("gevent.events").events
        pending = [start]

        def on_event(event: object) -> None:
            if isinstance(event, events.GeventDidPatchAllEvent) and pending:
                adapt()
                gevent.spawn(pending.pop())

        events.subscribers.append(on_event)
    else:
        start()


def _is_forking_gevent_worker() -> bool:
    return any(
        "gunicorn.GeventWorker" in class_names(type(frame.f_locals.get("worker")))
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__") == "gunicorn.arbiter"
    )


def adapt() -> None:
    """Replace the locks and queues that gevent has patched, and move threads to greenlets."""
    monkey = sys.modules["gevent.monkey"]
    if not monkey.is_module_patched("threading"):
        return
    modules = [it for name, it in list(sys.modules.items()) if name.startswith("seawall.") and it]
    modules.remove(sys.modules[__name__])  # It needs the native classes.
    roots = [*fork_aware_instances(), *(it for each in modules for it in vars(each).values())]
    instances = list(_own_objects(roots))
    # A native thread must not use gevent's locks, so those threads end first.
    restarts = [it.end_native_threads() for it in instances if isinstance(it, ThreadOwner)]
    replacements = _Replacements(monkey)
    for owner in (*modules, *instances):
        replacements.apply_to(owner)
    for restart in filter(None, restarts):
        restart()


class _Replacements:
    """Maps each unpatched object to one patched object, so that what was shared stays shared."""

    def __init__(self, monkey: Any) -> None:
        self._native_local = monkey.get_original("threading", "local")
        # By id. Each entry holds the old object, so that its id is not reused.
        self._known: dict[int, tuple[object, object]] = {
            id(old): (old, getattr(sys.modules[module], name))
            for module in ("threading", "queue")
            for name, old in monkey.saved.get(module, {}).items()
            if callable(old) and hasattr(sys.modules[module], name)
        }

    def apply_to(self, owner: object) -> None:
        for name, old in _attributes(owner):
            if (new := self._replace(old)) is not old:
                object.__setattr__(owner, name, new)

    def _replace(self, old: Any) -> Any:
        if id(old) not in self._known:
            self._known[id(old)] = old, self._build(old)
        return self._known[id(old)][1]

    def _build(self, old: Any) -> Any:
        """Return gevent's equivalent of `old`, or `old` itself if it needs none."""
        kind = type(old)
        # A lock that is held stays, because its holder must release that same lock.
        if kind is NativeLock and not old.locked():
            return threading.Lock()
        if kind is NativeRLock and repr(old).startswith("<unlocked"):
            return threading.RLock()
        if kind is threading.Condition and (lock := self._replace(old._lock)) is not old._lock:
            return threading.Condition(lock)
        if kind is NativeQueue and queue.SimpleQueue is not NativeQueue:
            new: queue.SimpleQueue[object] = queue.SimpleQueue()
            for _ in range(old.qsize()):
                new.put(old.get_nowait())
            return new
        if kind.__module__ == "selectors" and hasattr(old, "get_map") and old.get_map():
            selector = kind()
            for key in old.get_map().values():
                selector.register(key.fileobj, key.events, key.data)
            return selector
        if kind.__base__ is self._native_local and _is_own(old):
            members = {k: v for k, v in vars(kind).items() if k not in ("__dict__", "__weakref__")}
            return type(kind.__name__, (threading.local,), members)()
        return old


def _is_own(value: object) -> bool:
    return any(name.startswith("seawall.") for name in class_names(type(value)))


def _own_objects(roots: list[Any]) -> Iterator[Any]:
    """Yield seawall's objects among `roots`, and those that they hold. `gc.freeze` hides none."""
    seen: set[int] = set()
    pending = list(roots)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if is_own := _is_own(value):
            yield value
        if is_own or type(value) in _CONTAINERS:
            pending += gc.get_referents(value)


def _attributes(owner: object) -> list[tuple[str, Any]]:
    found = list(getattr(owner, "__dict__", {}).items())
    for cls in type(owner).__mro__:
        for name, slot in vars(cls).items():
            is_slot = isinstance(slot, MemberDescriptorType) and not name.startswith("__")
            if is_slot and hasattr(owner, name):
                found.append((name, getattr(owner, name)))
    return found
