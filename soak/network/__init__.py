"""Runs producers and workers on PostgreSQL while the network between them fails.

`python -m soak.network` takes about five minutes, on loopback only. Each process reaches a primary
with a synchronous standby through a relay of its own. `faults.py` has what goes wrong, and
`invariants.py` what must hold all the same.
"""
