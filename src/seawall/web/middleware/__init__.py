"""ASGI and WSGI middleware that limits incoming requests and sheds load."""

from seawall.web.middleware.asgi import ASGIMiddleware
from seawall.web.middleware.limits import Limit
from seawall.web.middleware.problems import Problem, problem_for
from seawall.web.middleware.request import Incoming
from seawall.web.middleware.wsgi import WSGIMiddleware

__all__ = ["ASGIMiddleware", "Incoming", "Limit", "Problem", "WSGIMiddleware", "problem_for"]
