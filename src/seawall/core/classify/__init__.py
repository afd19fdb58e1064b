"""Decides what an error means: whether a retry can help, and whether the call had an effect.

Policies, clients, jobs and workflow steps all ask this package, and have no rules of their own. It
knows the errors of common libraries by the names of their classes, so it imports none of them.
`predicates.py` has the questions, and the `*_rules.py` files have the answers for each library.

- The outermost known error decides.
- A library's wrapper means what the error inside it means. An unknown error means what its
  `__cause__` means.
- An `ExceptionGroup` is classified by its leaves.

No function here raises, whatever the error does when it is read.
"""

from seawall.core.classify.custom import register_error
from seawall.core.classify.database_rules import is_in_failed_transaction
from seawall.core.classify.predicates import (
    add_doubt,
    forbids_retry,
    has_history,
    is_connect_error,
    is_control_flow,
    is_definite,
    is_dns_error,
    is_io_error,
    is_limiter_rejection,
    is_malformed_request,
    is_network_error,
    is_overload,
    is_permanent,
    is_rejection,
    is_timeout,
    is_tls_error,
    is_transient,
    may_have_taken_effect,
    may_still_be_running,
    requested_wait,
    status_of,
    was_declined,
    was_never_sent,
)
from seawall.core.classify.resolve import leaves, meaning_of
from seawall.core.classify.responses import (
    is_definite_status,
    is_overload_status,
    is_transient_status,
    response_status,
)
from seawall.core.classify.retry_after import seconds_asked, wait_in_headers
from seawall.core.classify.sdk_rules import http_status_of_grpc, is_out_of_credit, mark_transient

__all__ = [
    "add_doubt",
    "forbids_retry",
    "has_history",
    "http_status_of_grpc",
    "is_connect_error",
    "is_control_flow",
    "is_definite",
    "is_definite_status",
    "is_dns_error",
    "is_in_failed_transaction",
    "is_io_error",
    "is_limiter_rejection",
    "is_malformed_request",
    "is_network_error",
    "is_out_of_credit",
    "is_overload",
    "is_overload_status",
    "is_permanent",
    "is_rejection",
    "is_timeout",
    "is_tls_error",
    "is_transient",
    "is_transient_status",
    "leaves",
    "mark_transient",
    "may_have_taken_effect",
    "may_still_be_running",
    "meaning_of",
    "register_error",
    "requested_wait",
    "response_status",
    "seconds_asked",
    "status_of",
    "wait_in_headers",
    "was_declined",
    "was_never_sent",
]
