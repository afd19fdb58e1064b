"""The states of jobs, and the constants that order them. The tables are in `storage/schema.py`.

A job's *rank* is its place among the ready jobs, lowest first. It is normally minus the job's
priority.
"""

from enum import StrEnum

#: Queues with this prefix hold workflow runs, which the functions for jobs leave alone.
WORKFLOW_PREFIX = "workflow:"
HIGHEST_PRIORITY = 1_000_000
#: The rank of a job whose worker died or handed it back: ahead of every priority.
FRONT = -HIGHEST_PRIORITY - 1


class JobState(StrEnum):
    """The state of a job. The last four states are final, though a dead job can be retried."""

    READY = "ready"
    DELAYED = "delayed"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    DEAD = "dead"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


#: The states of the jobs to which each action applies.
ACTION_STATES = {
    "retry": (JobState.DEAD, JobState.DELAYED),
    "cancel": (JobState.READY, JobState.DELAYED, JobState.RUNNING),
    "delete": tuple(state for state in JobState if state is not JobState.RUNNING),
}
