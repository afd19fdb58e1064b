"""Remembers a call's earlier attempts, so that its final outcome does not hide what they did.

For example, attempt 1 of a payment times out, and attempt 2 cannot connect. The last error alone
says that nothing was sent, but the payment may have been made. `RetryState` uses `AttemptHistory`
to add *doubt* to that error: a mark which says that the call may have taken effect.
"""

from seawall.core import classify
from seawall.policies.retry import outcomes
from seawall.policies.retry.outcomes import AttemptOutcome


class AttemptHistory:
    """The attempts before the latest one. `last_real` is the last that no policy rejected."""

    __slots__ = ("_doubt", "_has_returned", "last_real")

    def __init__(self) -> None:
        self.last_real: AttemptOutcome | None = None
        # An error after which the call may have taken effect.
        self._doubt: BaseException | None = None
        self._has_returned = False

    def add(self, outcome: AttemptOutcome) -> None:
        """Record an attempt that failed, just before the next one starts."""
        error = outcome.error
        if error is None or not classify.is_rejection(error):
            self.last_real = outcome
        if error is None:
            self._has_returned = True
            return
        # Prefer to keep a transient error, because it may be a lost response.
        keeps_earlier = self._doubt is not None and classify.is_transient(self._doubt)
        if not keeps_earlier and classify.may_have_taken_effect(error):
            self._doubt = error

    def outcome_hidden_by(self, error: BaseException) -> AttemptOutcome | None:
        """Return the earlier outcome that the caller should get in place of `error`, if any.

        `Rejected` would say that the function never ran. The error of an already failed transaction
        would hide why it failed.
        """
        if self.last_real is None:
            return None
        hides = classify.is_rejection(error) or classify.is_in_failed_transaction(error)
        return self.last_real if hides else None

    def mark(self, error: BaseException) -> None:
        """If an earlier attempt may have taken effect, make the final `error` show that."""
        if self.last_real is not None:
            outcomes.note_earlier_attempts(error)
        if self._doubt is None and not self._has_returned:
            return
        # With `PermanentError`, the user says that no attempt of the call took effect.
        if classify.may_have_taken_effect(error) or classify.is_permanent(error):
            return
        if self._doubt is not None:
            outcomes.add_history(error, self._doubt)
        classify.add_doubt(error)
