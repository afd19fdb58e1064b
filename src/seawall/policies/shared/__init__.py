"""The backends that share a breaker, a rate limiter or a bulkhead through a store.

Each backend sends its requests through its own `StoreClient`. One `StoreMonitor` for each store
sends the heartbeats and detects outages. A local policy imports only `settings.py` from here.

A *backend* is the object that holds a policy's state, in this process or in a database that
processes share.
"""
