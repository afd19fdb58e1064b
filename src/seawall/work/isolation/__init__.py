"""Runs jobs in processes of their own, for `isolation="process"`.

A worker imports this package's modules only if one of its tasks needs them.

The process pools of other libraries do not fit. One crash breaks the whole pool of
`concurrent.futures` and loky, and none of them can talk to a job while it runs.
"""
