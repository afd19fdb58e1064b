"""Keeps Django and SQLAlchemy correct when seawall runs the application's code.

- `cleanup`: runs a call on a reused thread, and ends its sessions and connections afterwards. Time
  limiters, hedges, thread pools, jobs, steps and health checks all use it.
- `attempt_writes`: rolls back a failed attempt that ran on its caller's thread.
- `django_db`, `sessions` and `session_events`: what those two need to know about each ORM.

An ORM is used only if the application has already imported it.
"""
