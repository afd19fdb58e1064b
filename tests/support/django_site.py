"""A Django site with one table, in two SQLite databases."""

import logging
from contextlib import closing, contextmanager
from wsgiref.util import setup_testing_defaults

import django
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connections, transaction
from django.http import HttpResponse
from django.urls import path

from seawall import TimeLimiter
from seawall.web import WSGIMiddleware

atomic = transaction.atomic


def set_up(folder):
    engine = {"ENGINE": "django.db.backends.sqlite3"}
    settings.configure(
        ROOT_URLCONF=__name__,
        DATABASES={
            "default": {**engine, "NAME": f"{folder}/default.db", "ATOMIC_REQUESTS": True},
            "other": {**engine, "NAME": f"{folder}/other.db"},
        },
    )
    django.setup()
    for alias in connections:
        _execute(alias, "create table orders (name text)")


def afresh(fn, *args):
    for alias in connections:
        _execute(alias, "delete from orders")
    return fn(*args)


def insert(name, using="default"):
    _execute(using, "insert into orders values (%s)", [name])


def rows(using="default"):
    return [name for (name,) in _execute(using, "select name from orders order by rowid")]


def _execute(alias, *statement):
    with connections[alias].cursor() as cursor:
        return cursor.execute(*statement).fetchall()


@contextmanager
def logged():
    lines, handler, log = [], logging.Handler(logging.ERROR), logging.getLogger("seawall")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)


def order(request, name):
    insert(name)
    transaction.set_rollback(name == "undo")
    return HttpResponse(status=400 if name == "undo" else 200)


urlpatterns = [path("<name>", order)]


def visit(*paths):
    """Request each path through the middleware. Returns the statuses, and the rows that remain."""
    app = WSGIMiddleware(get_wsgi_application(), TimeLimiter("site", timeout_duration=60))
    statuses = []
    for each in paths:
        setup_testing_defaults(environ := {"PATH_INFO": each})
        with closing(app(environ, lambda status, headers: statuses.append(status))) as body:
            list(body)
    return statuses, rows()
