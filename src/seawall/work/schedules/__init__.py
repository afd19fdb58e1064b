"""Schedules, which make a job or a run at each *tick* of a cron expression or an interval.

`schedule` is what users declare, and `timing` computes its ticks. Each worker has a `ticker` for
each store, which applies the `decisions` to the schedule's row. `targets` stores the jobs and runs.
`records` has the operator's commands, which need none of the application's code.
"""
