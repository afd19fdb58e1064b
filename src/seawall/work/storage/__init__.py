"""All the SQL of queues and workflows. Their SQLite or PostgreSQL database is called the *store*.

No other part of `work` holds SQL. `stores/dialect.py` explains the `{...}` placeholders. A function
that takes a store runs at once. One that returns an `Operation` can also share a round trip with
others, in a `Batch`.

`schema.py` explains the columns, `workflow/__init__.py` the words for runs, such as *parked*, and
`docs/reference/glossary.md` the other terms.

| Module | Operations |
|---|---|
| `schema` | the tables and their migrations |
| `inserts` | add jobs |
| `claims` | find, claim, renew and complete jobs |
| `locks` | pass over the jobs that others have locked, and keep their claims |
| `partitions`, `partition_schema` | claim jobs from partitions in turn |
| `held_slots` | count runs whose abandoned steps still run |
| `sweeps` | recover, expire and delete jobs; tell whether a worker is idle |
| `jobs`, `job_actions`, `job_metadata` | read jobs and queues; retry, cancel and delete jobs |
| `scans`, `job_search` | read an index a page at a time; find jobs in this way |
| `runs` | start runs, read and append to their journals |
| `messages` | send and read signals, and the messages between parent and child runs |
| `run_search`, `run_deletion` | find and count runs; delete them |
| `outlook` | for tests: find the next time at which a worker has something to do |
| `schedules` | read and change schedules |
| `loads` | count jobs and runs up to a limit, for the dashboard |
| `workers` | record and read the heartbeats of workers |
| `plans` | the versions of workflows, and what the supervisor looks for |
"""
