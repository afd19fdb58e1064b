"""The error for a call that could not take part in its transaction.

The other modules of this package raise it, when moving a call to another thread would lose writes
or hide them from the caller's transaction.
"""

from typing import NoReturn

from seawall.core.errors import PermanentError
from seawall.core.log import log


class OutsideTransaction(PermanentError):
    """A call ran on one of seawall's threads, and could not take part in its transaction.

    Either the call used a database on which its caller has a transaction open, or it left writes
    uncommitted and seawall rolled them back. The message says which, and what to change.
    """


def raise_outside_transaction(message: str) -> NoReturn:
    """Log `message` and raise it. The log matters because a fallback would hide the error."""
    log.error("%s", message)
    raise OutsideTransaction(message)
