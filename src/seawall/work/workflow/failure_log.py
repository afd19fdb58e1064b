"""Logs the failed attempts of a workflow's steps, undos and conditions.

A worker calls `log_if_failed` when an attempt is over. The last attempt is logged as an error, and
an attempt that will be retried at the level `INFO`.
"""

import logging
from collections.abc import Sequence

from seawall.core.errors import TimeLimitExceeded
from seawall.work.execution import log_failed_attempt
from seawall.work.workflow.agent import Agent, StepOutcome
from seawall.work.workflow.entries import JournalEntry


def log_if_failed(
    agent: Agent, outcome: StepOutcome | None, entries: Sequence[JournalEntry]
) -> None:
    """Log the attempt if `entries`, which the store has accepted, end it with a failure."""
    if outcome is not None and outcome.event == "succeeded" and not outcome.overdue:
        return
    action = agent.action.subject, agent.action.name
    events = {each.event: each for each in entries if (each.subject, each.name) == action}
    error: BaseException
    if "timed_out" in events:
        error = TimeLimitExceeded(events["timed_out"].data["error"], policy=agent.name)
    elif "failed" in events and outcome is not None and outcome.error is not None:
        error = outcome.error
    else:
        return
    is_last = "gave_up" in events
    level, which = (logging.ERROR, ", its last") if is_last else (logging.INFO, "")
    details = agent.title, type(error).__name__, agent.context.attempt, which
    log_failed_attempt(
        level, error, agent.log_fields(), "%s failed with %s at attempt %d%s", *details
    )
