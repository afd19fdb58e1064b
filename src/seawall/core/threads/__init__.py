"""The home of seawall's threads. Nothing outside this package starts one by itself.

| To | Use |
|---|---|
| run one function on a new thread | `start.start_thread` |
| repeat work, or do it when woken | `background_loop.BackgroundLoop` |
| run many short functions, with a limit | `pool.BoundedThreadPool` |
| run a user's call at once, and perhaps abandon it | `cache.THREAD_CACHE`, with `offload` |

All these threads are daemons, so none keeps the process from exiting. The loop, the pool and the
cache reset themselves in a forked child. The other modules carry a framework's state, such as a
database session, between a caller and the thread that runs its call.
"""
