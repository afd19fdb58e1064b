"""ASGI and WSGI middleware that limits incoming requests and sheds load.

Users wrap their application in `ASGIMiddleware` or `WSGIMiddleware`, and pass `Limit`s that say
which policies apply to which paths. The gRPC interceptors and the limits on single routes are built
from the same parts. Start reading at `base.py` and `permits.py`.
"""

from seawall.web.middleware.asgi import ASGIMiddleware
from seawall.web.middleware.limits import Limit
from seawall.web.middleware.problems import Problem, problem_for
from seawall.web.middleware.request import Incoming
from seawall.web.middleware.wsgi import WSGIMiddleware

__all__ = ["ASGIMiddleware", "Incoming", "Limit", "Problem", "WSGIMiddleware", "problem_for"]
