"""Serves the dashboard's page. Its scripts and styles are inlined, so it loads nothing else."""

import base64
import functools
import hashlib
from importlib import resources

from seawall.web.actuator.access import CHALLENGE, UNAUTHORIZED
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, Response
from seawall.web.actuator.visibility import unfiltered

# The scripts share one scope. While loading, each uses only those before it.
_SCRIPTS = ("dom", "timeline", "charts", "policies", "service", "work", "main")
_STYLES = ("theme", "layout", "parts")


@functools.cache
def _page() -> tuple[bytes, str]:
    """Return the HTML, and a Content-Security-Policy that allows only its own script and style."""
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
    """Return the page, which holds no data.

    A browser cannot send a token when it opens a page. So it gets the page with the status 401, and
    the page asks for the token.
    """
    is_browser = "text/html" in request.headers.get("accept", "")
    if request.caller is None and not (is_browser and context.access.has_credentials):
        raise HTTPError(*UNAUTHORIZED)
    html, policy = _page()
    headers = {"content-security-policy": policy, "referrer-policy": "same-origin"}
    if request.caller is None:
        return Response(html, "text/html; charset=utf-8", 401, {**headers, **CHALLENGE})
    return Response(html, "text/html; charset=utf-8", 200, headers)


ROUTES = [Route("GET", "dashboard", _dashboard, unfiltered, is_public=True)]
