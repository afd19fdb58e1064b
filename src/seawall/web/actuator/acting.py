"""What all of the actuator's POST endpoints share: who acts and why, the reply, and the errors.

An *action* is a request that changes something, such as one that pauses a queue. Its handler does
its work inside `with acting(...) as action:`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from seawall.core.audit import ActionKeywords, StateChanged, acting_from
from seawall.core.redaction import mask
from seawall.web.actuator.context import ActuatorContext
from seawall.web.actuator.messages import HTTPError, Request
from seawall.work import JobRunning, RunConflict, RunEnded, RunNotFound
from seawall.work.schedules.actions import ScheduleInUse, ScheduleNotFound

_SOURCES = ("actuator", "dashboard")


@dataclass(frozen=True, slots=True)
class Action:
    """The fields that the request of every action has."""

    context: ActuatorContext
    by: str
    reason: str
    if_revision: str | None

    @property
    def keywords(self) -> ActionKeywords:
        """The keywords for the function that carries out the action."""
        return {"by": self.by, "reason": self.reason or None, "if_revision": self.if_revision}

    def announce(self, verb: str, target: str) -> None:
        """Log an action that has changed something, and tell the actuator's listeners."""
        self.context.announce(verb, target, self.by, self.reason)

    def reply(
        self, changed: bool, verb: str, target: str, done: str, why_not: str
    ) -> dict[str, Any]:
        """Return the reply, which is `target` and then `done` or `why_not`. Announces a change."""
        if changed:
            self.announce(verb.upper(), target)
        message = f"{target} {done}" if changed else f"Nothing changed: {target} {why_not}"
        return {"changed": changed, "message": message}


@contextmanager
def acting(
    context: ActuatorContext, request: Request, *fields: str, needs_reason: bool = True
) -> Iterator[Action]:
    """Check the request of an action that has these `fields`. In the block, carry it out.

    An error that says that the action does not apply becomes a 404 or a 409.
    """
    request.allow_fields(*fields, "reason", "by", "source")
    reason, source = request.text("reason"), request.text("source") or _SOURCES[0]
    if not reason and (needs_reason or request.fields.get("reason") is not None):
        raise HTTPError(400, "give a reason: it must not be blank")
    if source not in _SOURCES:
        raise HTTPError(400, f"source must be {' or '.join(_SOURCES)}")
    # A revision that is empty or null must not make the action unconditional.
    revision = request.name("ifRevision") if "ifRevision" in request.fields else None
    # The field `by` is not verified, so the authenticated name is added: `alice (token)`.
    claimed = request.text("by")
    by = f"{claimed} ({request.caller})" if claimed else str(request.caller)
    try:
        with acting_from(source):
            yield Action(context, by, reason, revision)
    except (RunNotFound, ScheduleNotFound) as error:
        raise HTTPError(404, str(error)) from None
    except (StateChanged, RunConflict, RunEnded, JobRunning, ScheduleInUse) as error:
        raise HTTPError(409, mask(str(error))) from None
