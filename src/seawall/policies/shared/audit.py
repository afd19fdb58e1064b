"""Audit entries for actions that cannot share a transaction with their entry."""

from seawall.core.audit import NewEntry
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.core.redaction import clean_text
from seawall.core.shared_state import SharedState
from seawall.policies.shared.monitor import BACKGROUND_TIMEOUT


def record_afterwards(state: SharedState, entry: NewEntry) -> None:
    """Add the entry of an action that has happened. This blocks.

    If the store fails, it only logs: the action stands, and may be the repair of this outage.
    """
    try:
        state.add_audit(entry, None, BACKGROUND_TIMEOUT)
    except StoreUnavailable as error:
        log.error(
            "the %s is missing from the audit trail: %s", entry.action, clean_text(str(error))
        )
