"""URLs, and what is said about bad ones."""

import asyncio
import subprocess
import sys
import threading
import traceback
import weakref
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall.stores.base import redacted
from tests.support.calls import Script
from tests.support.servers import PASSWORD, free_port
from tests.support.stores import on


def told(error):
    """All that a log of the error would show, but for the test's own source lines."""
    chain = [error]
    while cause := chain[-1].__cause__ or (
        not chain[-1].__suppress_context__ and chain[-1].__context__
    ):
        chain.append(cause)
    return "".join(line for each in chain for line in traceback.format_exception_only(each))


def test_the_forms_of_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path.resolve() / "my jobs é.db"
    monkeypatch.setenv("SEAWALL_STORE", f"{file}\n")
    monkeypatch.setenv("SEAWALL_NAMESPACE", "shop-eu")

    for form in (None, file, str(file), file.name, f"sqlite:///{file.name}", f"sqlite:///{file}"):
        with seawall.connect(form) as store:
            assert (store.description, store.namespace) == (f"sqlite:///{file}", "shop-eu")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (None, "SEAWALL_STORE is not set"),
        ("", "path of a file"),
        (":memory:", "path of a file"),
        ("a\0b", "path of a file"),
        (b"jobs.db", "must be text, not bytes$"),
        ("sqlite://jobs.db", "sqlite:///relative"),
        ("sqlite:///jobs.db?mode=ro", "no options"),
        ("mysql://me:s3cret@127.0.0.1/db", "no store of the kind 'mysql'"),
        ("postgresql:/me:s3cret@127.0.0.1/db", "no //"),
        ("me:s3cret@127.0.0.1/db", "no //"),
        ("'postgresql://me:s3cret@127.0.0.1/db'", "neither a URL nor"),
        ("host=127.0.0.1 password=s3cret", "neither a URL nor"),
        ("postgresql://me:s3cret/x@127.0.0.1/db", "%2F"),
        ("redis://me:x@s3cret@127.0.0.1", "%40"),
        ("postgresql://me:s3cret%zz@127.0.0.1/db", "%25"),
        ("postgresql://me:s3cret@127.0.0.1/db?colour=red", "not one that PostgreSQL accepts"),
        ("postgresql://me:s3cret/db", "port .* is not a number"),
    ],
)
def test_a_bad_url_is_explained_and_never_quoted(url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SEAWALL_STORE", raising=False)

    with pytest.raises(seawall.ConfigError, match=message) as refusal:
        seawall.connect(url)

    assert "s3cret" not in told(refusal.value)
    assert list(tmp_path.iterdir()) == []


@given(
    st.text(), st.text(), st.sampled_from(["postgresql://me:{}@h/d", "postgres://h?password={}"])
)
def test_no_password_is_shown_whatever_it_holds(before, after, form):
    try:
        shown = repr(seawall.connect(form.format(f"{before}s3cret{after}")))
    except seawall.ConfigError as error:
        shown = told(error)

    assert "s3cret" not in shown


def test_a_description_keeps_what_tells_stores_apart():
    url = "postgresql://me:pw@db:5432/app?sslpassword=pw"

    assert redacted(url) == "postgresql://me:***@db:5432/app"


@pytest.mark.parametrize("namespace", ["", "Shop", "a__b", "a b", 'a"', "a" * 25, 7])
def test_a_bad_namespace_is_refused(namespace, tmp_path):
    with pytest.raises(seawall.ConfigError, match="namespace is"):
        seawall.connect(tmp_path / "store.db", namespace=namespace)


@on("postgres", "pgbouncer", "redis")
@pytest.mark.parametrize("fault", ["password", "port"])
def test_a_server_that_refuses_is_unavailable_on_first_use(site, fault, mode):
    right, wrong = {
        "password": (PASSWORD, f"{PASSWORD}x"),
        "port": (f":{site.server.port}", f":{free_port()}"),
    }[fault]

    with seawall.connect(site.url.replace(right, wrong)) as store:
        with pytest.raises(seawall.StoreUnavailable, match=r"127\.0\.0\.1") as failure:
            mode.method(store, "ping")
        assert PASSWORD not in told(failure.value) + repr(store)


def test_a_missing_driver_gives_the_install_command():
    program = "import sys, seawall; sys.modules['psycopg'] = None; seawall.connect('postgres://h')"

    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert "pip install '.[postgres]'" in run.stderr


def test_the_longest_namespace_leaves_room_for_the_longest_name(tmp_path):
    with seawall.connect(tmp_path / "store.db", namespace="n" * 24) as store:
        # PostgreSQL cuts a name after 63 bytes.
        assert len(store.sql_text("{" + "t" * 29 + "}").strip('"')) == 63
        with pytest.raises(ValueError, match="too long"):
            store.sql_text("{" + "t" * 30 + "}")


@pytest.mark.parametrize(("text", "is_valid"), [(" 1000 ", True), ("1001", False), ("ten", False)])
def test_the_pool_size_in_the_environment_is_checked(tmp_path, monkeypatch, text, is_valid):
    monkeypatch.setenv("SEAWALL_POOL_SIZE", text)

    with nullcontext() if is_valid else pytest.raises(seawall.ConfigError, match="POOL_SIZE"):
        seawall.connect(tmp_path / "store.db").close()


def test_a_url_in_place_of_a_store_is_explained_and_not_quoted(monkeypatch):
    monkeypatch.delitem(sys.modules, "seawall.django", raising=False)
    with pytest.raises(seawall.ConfigError, match=r"is a str, .* seawall\.connect\(url\)$"):
        seawall.Queue("q", "postgresql://me:s3cret@127.0.0.1/db")

    monkeypatch.setitem(sys.modules, "seawall.django", None)
    with pytest.raises(seawall.ConfigError, match=r"\(url\) or seawall\.django\.store\(\)$"):
        seawall.Queue("q", "postgresql://me:s3cret@127.0.0.1/db")


@pytest.mark.parametrize("how", ["plain", "lazy"])
def test_closing_a_store_ends_its_threads_and_the_work_of_its_policies(site, how):
    url, closed = site.url if how == "plain" else lambda: site.url, Script(None)
    with seawall.connect(url, namespace=site.namespace) as store:
        thread = asyncio.run(store.call(threading.current_thread).wait())
        assert store.call(threading.current_thread).block() is threading.current_thread()
        assert store.is_durable is (site.kind != "redis")
        store.shared.on_close = weakref.WeakMethod(closed.__call__)

    thread.join(10)
    assert (closed.calls, thread.is_alive()) == (1, False)
