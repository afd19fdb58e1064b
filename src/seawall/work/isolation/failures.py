"""`Failure`: carries a job's error from the child process that ran the job to the worker.

The worker decides about a retry from the error, so the copy must be classified as the original was.
An error is *definite* if the failed call certainly had no effect.

`pickle` loses an error's cause, and cannot load the errors of many libraries, whose constructors
take other arguments than they store. So an error is copied piece by piece, without its constructor.
"""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple

from seawall.core import classify
from seawall.core.errors import PermanentError, Rejected, SeawallError
from seawall.work.execution.failure_log import REMOTE_OUTLINE, outline
from seawall.work.payloads import describe_error

_MAX_ERRORS = 100
_MAX_PIECE_BYTES = 2**20


class RemoteError(SeawallError):
    """Stands for a job's error that could not be copied from the job's process."""

    transient = definite = False


classify.register_error(RemoteError, transient=lambda e: e.transient, definite=lambda e: e.definite)


class _Meaning(NamedTuple):
    """How an error is classified, which is what decides about a retry."""

    transient: bool
    definite: bool
    rejection: bool
    forbids_retry: bool

    @classmethod
    def of(cls, error: BaseException) -> "_Meaning":
        return cls(
            classify.is_transient(error),
            classify.is_definite(error),
            classify.is_rejection(error),
            classify.forbids_retry(error),
        )


class _PackedError(NamedTuple):
    """An error in pieces. Each is from `_pack`."""

    cls: Any
    args: list[Any]
    attributes: dict[str, Any]


class Failure(NamedTuple):
    """An error in a form that can always be pickled. `description` is from `describe_error`."""

    description: tuple[str, str]
    outline: str
    packed: Any
    meaning: _Meaning
    wait: float | None
    #: Whether the job has left work running, so that its process must not get another job.
    is_tainted: bool

    @classmethod
    def of(cls, error: BaseException, is_tainted: bool = False) -> "Failure":
        """Describe `error`, in the job's process."""
        wait = classify.requested_wait(error)
        packed, meaning = _pack(error, set()), _Meaning.of(error)
        return cls(describe_error(error), outline(error), packed, meaning, wait, is_tainted)

    def error(self) -> BaseException:
        """Return a copy of the error, or else another error that is classified in the same way."""
        summary, trace = self.description
        error = _unpack(self.packed)
        if not isinstance(error, BaseException) or _Meaning.of(error) != self.meaning:
            error = self._substitute(summary)
        if self.wait is not None and classify.requested_wait(error) is None:
            vars(error)["retry_after"] = self.wait  # Its response could not be copied.
        vars(error)["__notes__"] = [f"In the job's process:\n{trace}"]
        vars(error)[REMOTE_OUTLINE] = self.outline
        return error

    def _substitute(self, summary: str) -> BaseException:
        """Return an error of seawall's that is classified as the original was."""
        if self.meaning.rejection:
            return Rejected(summary)
        if self.meaning.forbids_retry:
            return PermanentError(summary)
        error = RemoteError(summary)
        error.transient, error.definite = self.meaning.transient, self.meaning.definite
        return error


def _pack(value: Any, seen: set[int]) -> Any:
    """Return a `_PackedError`, a list of them, pickled bytes, or `None` for what cannot be sent."""
    try:
        if not isinstance(value, BaseException):
            data = pickle.dumps(value)
            return data if len(data) <= _MAX_PIECE_BYTES else None
        if id(value) in seen or len(seen) >= _MAX_ERRORS:
            return None
        seen.add(id(value))
        if isinstance(value, BaseExceptionGroup):
            args = [_pack(value.message, seen), [_pack(each, seen) for each in value.exceptions]]
        else:
            args = [_pack(each, seen) for each in value.args]
        links = "__cause__", "__context__", "__suppress_context__"
        attributes = {name: getattr(value, name) for name in links} | vars(value)
        packed = {name: _pack(each, seen) for name, each in attributes.items()}
        return _PackedError(pickle.dumps(type(value)), args, packed)
    except Exception:
        return None


def _unpack(packed: Any) -> Any:
    """Reverse `_pack`. A piece that cannot be loaded becomes `None`."""
    try:
        if isinstance(packed, list):
            return list(map(_unpack, packed))
        if not isinstance(packed, _PackedError):
            return packed and pickle.loads(packed)
        cls, args = pickle.loads(packed.cls), _unpack(packed.args)
        built_in = next(
            each
            for each in cls.__mro__
            if each.__module__ == "builtins" and issubclass(each, BaseException)
        )
        error = built_in.__new__(cls, *args)
        built_in.__init__(error, *args)
        for name, value in packed.attributes.items():
            with suppress(Exception):
                built_in.__setattr__(error, name, _unpack(value))
        return error
    except Exception:
        return None
