"""The page, put together from `assets/` so that it needs no other request and no other host."""

import base64
import functools
import hashlib
from importlib import resources

from seawall.web.actuator.access import CHALLENGE, UNAUTHORIZED
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, Response
from seawall.web.actuator.visibility import unfiltered

# They share one scope, and each uses only those before it until `main` starts them all.
_SCRIPTS = ("dom", "timeline", "charts", "policies", "service", "work", "main")
_STYLES = ("theme", "layout", "parts")


@functools.cache
def _page() -> tuple[bytes, str]:
    assets = resources.files(__package__) / "assets"
    script = "".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style = "".join((assets / f"{name}.css").read_text("utf-8") for name in _STYLES)
    html = (assets / "page.html").read_text("utf-8")
    html = html.replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return html.encode(), policy


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _dashboard(context: ActuatorContext, request: Request) -> Response:
    """A browser cannot send a token when it opens a page, so the 401 is the page that asks for it.

    The page holds no data.
    """
    is_browser = "text/html" in request.headers.get("accept", "")
    if request.who is None and not (is_browser and context.access.admits_anyone):
        raise HTTPError(*UNAUTHORIZED)
    html, policy = _page()
    headers = {"content-security-policy": policy, "referrer-policy": "same-origin"}
    if request.who is None:
        return Response(html, "text/html; charset=utf-8", 401, {**headers, **CHALLENGE})
    return Response(html, "text/html; charset=utf-8", 200, headers)


ROUTES = [Route("GET", "dashboard", _dashboard, unfiltered, open=True)]
