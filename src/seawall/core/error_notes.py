"""Attaches information to an exception, for the user or for a retry further out.

Policies use `add_note` to explain a decision in the traceback. They use `forbid_repeat` when
another attempt would be unsafe, and `Retry` checks for that with `no_repeat_reason`.
"""

_NOT_REPEATABLE = "seawall_not_repeatable"


def add_note(error: BaseException, note: str) -> None:
    """Add `note` to the error once. Many calls can raise the same exception object."""
    if note not in getattr(error, "__notes__", ()):
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def forbid_repeat(error: BaseException, reason: str) -> None:
    """Tell the retries further out why the attempt that raised `error` must not be repeated."""
    vars(error)[_NOT_REPEATABLE] = reason


def no_repeat_reason(error: BaseException | None) -> str | None:
    """Return the reason that `forbid_repeat` attached to `error`, if any."""
    return None if error is None else vars(error).get(_NOT_REPEATABLE)
