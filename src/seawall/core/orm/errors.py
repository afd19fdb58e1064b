"""The error for a call that could not take part in its transaction."""

from typing import NoReturn

from seawall.core.errors import PermanentError
from seawall.core.log import log


class OutsideTransaction(PermanentError):
    """A call that a policy moved to another thread could not take part in its transaction."""


def raise_outside_transaction(message: str) -> NoReturn:
    # Logged as well, because a fallback would hide the error.
    log.error("%s", message)
    raise OutsideTransaction(message)
