"""Builds and serves the dashboard's HTML page, for operators.

The scripts and styles in `assets/` are inlined, so the page loads no other file. It then polls
seawall's HTTP API for its data.
"""

import base64
import functools
import hashlib
import posixpath
import re
from importlib import resources

from seawall.web.actuator.access import CHALLENGE, UNAUTHORIZED
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, Response
from seawall.web.actuator.visibility import unfiltered

_STYLES = ("theme", "layout", "parts", "lists", "charts")
_IMPORT = re.compile(r'^import \{[^}]*\} from "([^"]+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)


def _asset(path: str) -> str:
    return (resources.files(__package__) / "assets" / path).read_text("utf-8")


def _joined_modules(path: str, seen: set[str]) -> str:
    """Return the ES module at `path`, after the modules that it imports, as one module.

    The page is one response, so that a rolling deploy cannot mix the files of two releases. The
    modules then share a scope: their top-level names must differ, and an import cannot be renamed.
    """
    if path in seen:
        return ""
    seen.add(path)
    source, folder = _asset(path), posixpath.dirname(path)
    imported = [posixpath.normpath(posixpath.join(folder, it)) for it in _IMPORT.findall(source)]
    own = _EXPORT.sub("", _IMPORT.sub("", source))
    return "".join(_joined_modules(each, seen) for each in imported) + own


@functools.cache
def _page() -> tuple[bytes, str]:
    """Return the HTML, and a Content-Security-Policy that allows only its own script and style."""
    script = _joined_modules("main.js", set())
    style = "".join(_asset(f"styles/{name}.css") for name in _STYLES)
    html = _asset("page.html").replace("/* style */", style).replace("/* script */", script)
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
