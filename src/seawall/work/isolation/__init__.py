"""Runs jobs in child processes of a worker, for tasks that have `isolation="process"`.

Such a job can be killed at its time limit, and cannot crash the worker. `pool` and `call` run in
the worker, and `child` in the *job process*. `messages` has what they send to each other.

A worker imports this package's modules only if one of its tasks needs them.

The process pools of other libraries do not fit. One crash breaks the whole pool of
`concurrent.futures` and loky, and none of them can talk to a job while it runs.
"""
