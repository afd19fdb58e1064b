"""Starts and manages all of seawall's threads. No other package starts a thread directly.

| To | Use |
|---|---|
| run one function on a new thread | `start.start_thread` |
| repeat work, or do it when woken | `background_loop.BackgroundLoop` |
| run many short functions, with a limit | `pool.BoundedThreadPool` |
| run a user's call at once, and perhaps abandon it | `cache.THREAD_CACHE`, with `offload` |

All these threads are daemons, so none keeps the process from exiting. The loop, the pool and the
cache reset themselves in a forked child. The other modules carry a framework's state, such as a
database session, between a caller and the thread that runs its call.

There are two pools because they need opposite ways to hand over work:
- The threads of `BoundedThreadPool` share one queue. A thread that is awake takes the next
  function, so a batch of short functions needs few thread switches. On the cache, where every call
  wakes a thread, such a batch takes about three times as long.
- Each thread of the cache has its own inbox, and the thread that became idle last gets the next
  call. So the extra threads of a burst stay idle and end. With a shared queue the threads would
  take turns, and light traffic would keep all of them alive. That is acceptable only with a limit.
"""
