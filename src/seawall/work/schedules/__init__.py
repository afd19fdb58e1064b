"""Schedules, which make a job or a run at each *tick* of a cron expression or an interval.

- `schedule` has the class that users get, and `timing` computes its ticks.
- `ticker` is the worker's loop that fires schedules. `decisions` tells it what to do, and `targets`
  stores the jobs and runs.
- `records` and `actions` list and manage schedules, without the application's code.
"""
