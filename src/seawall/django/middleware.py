"""Turns a view's rejections and timeouts into HTTP responses."""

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
