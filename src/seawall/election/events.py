"""The events of leader election.

Users receive them with `election.subscribe`. A *term* is one period of leadership, and `fence` is
its number, which is higher than that of every earlier term. `holder` is this process's name.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class LeaderElected(Event):
    """This process, as `holder`, began the term `fence`."""

    kind, type = "leader_election", "ELECTED"
    holder: str
    fence: int


@dataclass(frozen=True)
class LeaderResigned(Event):
    """This process ended the term `fence` by choice."""

    kind, type = "leader_election", "RESIGNED"
    holder: str
    fence: int


@dataclass(frozen=True)
class LeaderDeposed(Event):
    """This process lost the term `fence`, for `reason`."""

    kind, type = "leader_election", "DEPOSED"
    holder: str
    fence: int
    reason: str
