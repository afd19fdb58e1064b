"""Runs the travel shop under steady load while its partners, its processes and its store fail.

`python -m soak` takes ten minutes, on SQLite and PostgreSQL side by side and on loopback only.
Each store gets two web processes and two workers, started as the shop's README says.

Killing a process would hide its leaks, so one web process and one worker are killed only at the
start, and those two are measured. So that the store's size can level off within minutes, the shop
keeps finished work for two minutes and PostgreSQL's autovacuum looks every 5 s.
"""
