"""Django middleware that turns seawall's errors in a view into HTTP responses.

Users add it to `MIDDLEWARE`. If a view calls a dependency whose circuit breaker is open, the client
then gets a 503 with `Retry-After`, and not a 500. A timeout becomes a 504.
"""

from typing import Any

from django.http import HttpResponse
from django.utils.deprecation import MiddlewareMixin

from seawall.web.middleware.problems import Problem, find_problem


class Middleware(MiddlewareMixin):  # type: ignore[misc]
    """Answers with `seawall.web.problem_for` if a view raises one of the errors that it takes.

    With `ATOMIC_REQUESTS`, the view's transaction has been rolled back by then.
    """

    def process_exception(self, request: Any, exception: Exception) -> Any:
        problem = find_problem(exception)
        return None if problem is None else response_for(problem)


def response_for(problem: Problem) -> Any:
    """Return `problem` as Django's response."""
    return HttpResponse(problem.body, status=problem.status, headers=problem.headers)
