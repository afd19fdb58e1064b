"""Turns a view's rejections and timeouts into HTTP responses."""

from typing import Any

from django.http import HttpResponse
from django.utils.deprecation import MiddlewareMixin

from seawall.web.middleware.problems import find_problem


class Middleware(MiddlewareMixin):  # type: ignore[misc]
    """Answers with `seawall.web.problem_for` if a view raises one of the errors that it takes.

    With `ATOMIC_REQUESTS`, the view's transaction has been rolled back by then.
    """

    def process_exception(self, request: Any, exception: Exception) -> Any:
        problem = find_problem(exception)
        if problem is None:
            return None
        return HttpResponse(problem.body, status=problem.status, headers=problem.headers)
