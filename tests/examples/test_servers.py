"""Both example sites under production servers, with two server processes and a worker."""

import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from tests.support.servers import free_port, until

pytestmark = pytest.mark.chaos

EXAMPLES = Path(__file__).parents[2] / "examples"
GUNICORN = "gunicorn --workers 2 --bind 127.0.0.1:{port} --worker-class "
UVICORN = "uvicorn --workers 2 --port {port}"
TOKEN = {"Authorization": "Bearer operator"}


@contextmanager
def running(command, folder, env):
    words = [sys.executable, "-m", *command.split()]
    with subprocess.Popen(words, cwd=folder, env=env) as process:
        try:
            yield process
        finally:
            children = psutil.Process(process.pid).children() if process.poll() is None else []
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()
                for child in children:
                    with suppress(psutil.NoSuchProcess):
                        child.kill()


@contextmanager
def serving(command, folder, env, path="/actuator/health"):
    port = free_port()

    def answers():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return client.get(path)

    with (
        running(command.format(port=port), folder, env) as server,
        # Each request has a new connection, so that both server processes get some.
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Connection": "close"},
            timeout=30,
            trust_env=False,
        ) as client,
    ):
        until(answers, pause=0.1)
        yield client


@pytest.fixture
def bookshop_env(request, tmp_path):
    env = {**os.environ, "BOOKSHOP_TOKEN": "operator", "BOOKSHOP_FILE": f"{tmp_path}/shop.db"}
    env["DJANGO_SETTINGS_MODULE"] = "bookshop.settings"
    env.pop("PGDATABASE", None)
    with ExitStack() as stack:
        if request.param == "postgres":
            server, name = request.getfixturevalue("postgres"), f"b{uuid.uuid4().hex[:12]}"
            server.sql(f"CREATE DATABASE {name}")
            stack.callback(server.sql, f"DROP DATABASE {name} WITH (FORCE)")
            url = urlsplit(server.url)
            env.update(PGDATABASE=name, PGHOST=url.hostname, PGPORT=str(url.port))
            env.update(PGUSER=url.username, PGPASSWORD=url.password)
        yield env


@pytest.mark.parametrize(
    ("server", "bookshop_env"),
    [
        (GUNICORN + "sync bookshop.wsgi", "sqlite"),
        (GUNICORN + "sync --preload bookshop.wsgi", "postgres"),
        (GUNICORN + "gthread --threads 4 bookshop.wsgi", "postgres"),
        (GUNICORN + "gthread --threads 4 --preload bookshop.wsgi", "sqlite"),
        (GUNICORN + "gevent bookshop.wsgi", "postgres"),
        (GUNICORN + "gevent -c gevent.conf.py --preload bookshop.wsgi", "postgres"),
        (GUNICORN + "gevent -c gevent.conf.py --preload bookshop.wsgi", "sqlite"),
        (UVICORN + " bookshop.asgi:application", "postgres"),
    ],
    indirect=["bookshop_env"],
    ids=lambda value: value.removeprefix(GUNICORN).removeprefix(UVICORN),
)
def test_the_bookshop(server, bookshop_env):
    where = EXAMPLES / "django_bookshop", bookshop_env
    with running("django migrate", *where) as migrate:
        assert migrate.wait() == 0
    order = {"title": "Emma", "email": "ada@example.org"}

    with running("seawall worker", *where) as worker, serving(server, *where) as client:
        statuses = [client.post("/orders", data=order).status_code for _ in range(8)]
        assert statuses == [201] * 5 + [429] * 3
        assert client.get("/stock/Emma").json() == {"copies": 3}
        assert client.get("/stock/Slow").status_code == 504
        for number in range(1, 6):
            until(lambda n=number: client.get(f"/orders/{n}").json()["confirmed"], pause=0.05)
        assert "emails" in client.get("/actuator/queues", headers=TOKEN).text
        assert "<html" in client.get("/actuator/dashboard", headers=TOKEN).text
        with client.stream("GET", "/actuator/streamcircuitbreakerevents", headers=TOKEN) as stream:
            assert stream.status_code == 200
            assert next(stream.iter_bytes())

    assert worker.returncode == 0


@pytest.mark.parametrize(
    "server",
    [GUNICORN + "asgi", GUNICORN + "asgi --preload", UVICORN],
    ids=["gunicorn", "gunicorn --preload", "uvicorn"],
)
def test_the_travel_shop(server, postgres):
    folder = EXAMPLES / "travel_shop"
    order = {"city": "Lisbon", "email": "ada@example.org", "card": "tok_1"}

    with serving("uvicorn shop.fake_partners:app --port {port}", folder, os.environ) as partners:
        env = {**os.environ, "SHOP_PARTNERS": str(partners.base_url), "SHOP_TOKEN": "operator"}
        env.update(SEAWALL_STORE=postgres.url, SEAWALL_NAMESPACE=f"t{uuid.uuid4().hex[:12]}")
        with (
            running("seawall worker shop.trips shop.emails shop.reports", folder, env),
            serving(f"{server} shop.web:app", folder, env) as client,
        ):
            assert client.get("/fares/Lisbon").json()["cents"] > 0
            assert client.put("/orders/17", json=order).status_code == 202
            until(lambda: client.get("/orders/17").json()["status"] == "completed", pause=0.1)
            assert "<html" in client.get("/actuator/dashboard", headers=TOKEN).text
