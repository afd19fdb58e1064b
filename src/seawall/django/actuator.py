"""The Django view that serves the *actuator*: seawall's HTTP API and dashboard for operators.

`urls.py` routes to this view. The actuator is a WSGI application, so the view converts Django's
request to WSGI and the response back. There is one actuator for each process.
"""

import inspect
from collections.abc import AsyncIterator, Iterable, Mapping
from threading import Lock
from typing import Any
from urllib.parse import urlencode

from asgiref.sync import sync_to_async
from django.conf import global_settings, settings
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import HttpResponse, HttpResponseRedirect, StreamingHttpResponse
from django.shortcuts import resolve_url
from django.urls import NoReverseMatch, is_valid_path, reverse

from seawall.core.errors import ConfigError
from seawall.django import conf, database
from seawall.web.actuator import Actuator

_lock = Lock()
_built: list[Actuator] = []


def project_actuator() -> Actuator:
    """Return the actuator that `SEAWALL["ACTUATOR"]` describes. The first call builds it."""
    with _lock:
        if not _built:
            _built.append(_build(conf.imported(conf.option("ACTUATOR"))))
        return _built[0]


def _build(given: Actuator | Mapping[str, Any] | None) -> Actuator:
    if isinstance(given, Actuator):
        return given
    known = inspect.signature(Actuator).parameters
    if unknown := [key for key in given or () if key not in known]:
        raise ConfigError(
            f"SEAWALL['ACTUATOR'] has an unknown key {unknown[0]!r}. It takes {', '.join(known)}"
        )
    options = {"store": database.store_if_usable(), **(given or {})}
    for name in options.keys() & {"registry", "health", "store", "authorize"}:
        options[name] = conf.imported(options[name])
    return Actuator(**options)


def view(request: Any, path: str = "") -> Any:
    """Pass the request to the actuator, under WSGI or ASGI."""
    prefix = request.path.removesuffix(path).rstrip("/")
    environ = {
        **request.META,
        # WSGI passes the UTF-8 bytes of a path as Latin-1 text.
        "SCRIPT_NAME": prefix.encode().decode("latin-1"),
        "PATH_INFO": f"/{path}".encode().decode("latin-1"),
        "wsgi.input": request,
        "django.request": request,
    }
    start: dict[str, Any] = {}

    def start_response(status: str, headers: list[tuple[str, str]], *_: Any) -> Any:
        start.update(status=int(status[:3]), headers=dict(headers))

    body = project_actuator().wsgi(environ, start_response)
    if start["status"] == 401 and path == "dashboard" and (sign_in := _sign_in(request)):
        return sign_in
    if isinstance(body, list):
        return HttpResponse(b"".join(body), **start)
    # Under ASGI, Django would read a synchronous stream to its end before it sent any of it.
    return StreamingHttpResponse(
        _AsyncStream(body) if isinstance(request, ASGIRequest) else body, **start
    )


def _sign_in(request: Any) -> Any:
    """Return a redirect to Django's login page, if signing in is the only way to be let in."""
    given = conf.option("ACTUATOR")
    options = given if isinstance(given, Mapping) else {}
    if not options.get("authorize") or options.get("token") or options.get("read_token"):
        return None
    if not hasattr(request, "user") or request.user.is_authenticated:
        return None
    login = settings.LOGIN_URL
    if login == global_settings.LOGIN_URL and not is_valid_path(login):
        try:
            login = reverse("admin:login")
        except NoReverseMatch:
            return None
    url = resolve_url(login)
    query = urlencode({"next": request.get_full_path()}, safe="/")
    return HttpResponseRedirect(f"{url}{'&' if '?' in url else '?'}{query}")


def mark_view() -> Any:
    """Return `view`, exempt from what Django wraps around other views.

    The actuator checks credentials and origins itself, and a probe must get its answer while the
    database is down.
    """
    vars(view).update(
        csrf_exempt=True, login_required=False, _non_atomic_requests=set(connections.settings)
    )
    return view


class _AsyncStream:
    """A WSGI body as an asynchronous one. Django calls `close` when the response ends."""

    def __init__(self, body: Iterable[bytes]) -> None:
        self._parts, self.close = iter(body), getattr(body, "close")  # noqa: B009

    async def __aiter__(self) -> AsyncIterator[bytes]:
        read = sync_to_async(lambda: next(self._parts, None), thread_sensitive=False)
        try:
            while (part := await read()) is not None:
                yield part
        finally:
            self.close()
