"""`connect(function)`, and the redirection of every store for a test."""

import inspect
import signal
import socket
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pydantic
import pytest

import seawall
from seawall.core.clock import SYSTEM_CLOCK
from seawall.stores.lazy import LazyStore, redirect_stores
from seawall.stores.sql import Schema, SqlStore
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import Script, holds_after_fork
from tests.support.servers import free_port, until
from tests.support.stores import on


def task_of(store):
    return seawall.Queue("q", store).task(name="t")(lambda value=None: value)


class Setting:
    """A URL that an app factory sets later."""

    url, reads = None, 0

    def __call__(self):
        self.reads += 1
        return self.url


def test_declaring_work_does_not_call_the_function(sql_site):
    setting = Setting()
    with seawall.connect(setting, namespace=sql_site.namespace) as store:
        task, election = task_of(store), seawall.LeaderElection("e", store)
        workflow = seawall.Workflow("w", store)
        workflow.step(name="only")(lambda ctx: ctx.input)
        worker = seawall.Worker(task.queue, workflow)
        assert "not used yet" in repr(store)
        assert not hasattr(store, "__wrapped__")
        assert setting.reads == 0

        setting.url = sql_site.url
        job, run = task.enqueue(1), workflow.start(2)
        worker.run_until_idle(timeout=60)
        with election.lead() as term:
            task.options(term=term).enqueue()

        assert (job.result(), run.record().status) == (1, "completed")
        assert task_of(sql_site.connect()).queue.stats().ready == 1
        assert setting.reads == 1


def test_shared_policies_connect_at_their_first_call(site):
    setting, shared = Setting(), {"store_timeout": 30}
    limit = {"limit_for_period": 1, "limit_refresh_period": "1h", "timeout_duration": 0, **shared}
    with seawall.connect(setting, namespace=site.namespace) as store:
        call = seawall.Pipeline(
            seawall.CircuitBreaker("b", store=store, **shared),
            seawall.RateLimiter("l", store=store, **limit),
            seawall.Bulkhead("k", store=store, **shared),
        )(lambda: 1)
        assert setting.reads == 0

        setting.url = site.url
        assert call() == 1
        with pytest.raises(seawall.RequestNotPermitted):
            seawall.RateLimiter("l", store=site.connect(), **limit)(lambda: 1)()


def test_the_first_call_waits_while_the_store_opens(tmp_path):
    def slow_url():
        time.sleep(0.5)  # As the import of a driver, and a TLS handshake.
        return tmp_path / "s.db"

    limit = {"limit_for_period": 1, "limit_refresh_period": "1h", "on_store_error": "reject"}
    with seawall.connect(slow_url) as store:
        assert seawall.RateLimiter("l", store=store, store_timeout="300ms", **limit)(lambda: 1)()


def test_a_registry_follows_the_overrides_of_a_store_that_no_call_uses(tmp_path, monkeypatch):
    monkeypatch.setattr("seawall.policies.overrides.controller._DEFERRED_POLL_SECONDS", 0.01)
    config = {"resilience4j.circuitbreaker.instances.b.slidingWindowSize": 10}
    with seawall.connect(tmp_path / "s.db") as other:
        seawall.Registry(config, store=other).overrides.force("b")
        with seawall.connect(lambda: tmp_path / "s.db") as unused:
            registry = seawall.Registry(config, store=unused)
            until(lambda: registry.circuit_breaker("b").state is seawall.State.FORCED_OPEN)


def test_a_function_that_fails_is_called_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SEAWALL_STORE", str(tmp_path / "other.db"))
    settings = {}
    with seawall.connect(lambda: settings["url"]) as store:
        with pytest.raises(KeyError):
            store.ping()
        settings["url"] = None
        with pytest.raises(seawall.ConfigError, match="returned no URL"):
            task_of(store).enqueue()
        settings["url"] = tmp_path / "s.db"
        task_of(store).enqueue()
    assert not (tmp_path / "other.db").exists()


def test_threads_that_race_open_one_store(tmp_path):
    setting, barrier, found = Setting(), threading.Barrier(8), set()
    setting.url = tmp_path / "s.db"
    with seawall.connect(setting) as store:

        def use():
            barrier.wait()
            found.add(store.resolve())

        threads = [threading.Thread(target=use) for _ in range(8)]
        [each.start() for each in threads]
        [each.join() for each in threads]
    assert (len(found), setting.reads) == (1, 1)


@on("redis")
def test_a_queue_rejects_redis_at_its_first_use(site):
    with seawall.connect(lambda: site.url) as store:
        task = task_of(store)
        store.ping()
        assert not store.is_durable
        with pytest.raises(seawall.ConfigError, match="Use SQLite or PostgreSQL"):
            task.enqueue()


def test_every_member_of_a_store_is_forwarded_or_built_on_those_that_are():
    built_on_others = {"call", "steps", "ping", "ping_async", "execute", "sql_text"}
    built_on_others |= {"unavailable_error", "timeout_error"}
    its_own = {"joins_transactions", "open_transaction"}
    members = {name for name, _ in inspect.getmembers(SqlStore) if not name.startswith("_")}

    assert members - set(vars(LazyStore)) == built_on_others | its_own


@pytest.fixture
def replace(tmp_path):
    made = []

    def replace(namespace):
        made.append(SqliteStore(str(tmp_path / f"replacement{len(made)}.db"), namespace))
        return made[-1]

    yield replace
    for store in made:
        store.close()


def test_a_redirected_store_is_empty_and_is_itself_again_afterwards(sql_site, replace):
    store, never_opened = sql_site.connect(), seawall.connect(Setting())
    task = task_of(store)
    task.enqueue("real")

    with redirect_stores(replace):
        task.enqueue("test")
        task_of(never_opened).enqueue("other namespace")
        made_inside = task_of(sql_site.connect())
        with redirect_stores(replace):
            assert task.queue.stats().ready == 0
        with closing(sqlite3.connect(":memory:")) as conn:
            task.options(conn=conn).enqueue("conn")
        assert [job.args for job in made_inside.queue.jobs("ready")] == [["test"], ["conn"]]

    assert not isinstance(store, LazyStore)
    for each in (task, made_inside):
        assert [job.args for job in each.queue.jobs("ready")] == [["real"]]


def test_a_redirected_limiter_spends_no_real_permits(store, replace):
    settings = {"limit_for_period": 2, "limit_refresh_period": "1h", "timeout_duration": 0}
    call = seawall.RateLimiter("l", store=store, store_timeout=30, **settings)(lambda: None)
    call()

    with redirect_stores(replace):
        call(), call()
        with pytest.raises(seawall.RequestNotPermitted):
            call()

    call()
    with pytest.raises(seawall.RequestNotPermitted):
        call()


def test_a_lazy_store_that_is_down_is_an_outage_at_once():
    limit = {"limit_for_period": 1, "limit_refresh_period": "1h", "on_store_error": "reject"}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"postgresql://u:secret@127.0.0.1:{unused.getsockname()[1]}/db"
        for function in (lambda: url, lambda: {}[url]):
            with seawall.connect(function) as store:
                call = seawall.RateLimiter("l", store=store, store_timeout="1h", **limit)(lambda: 1)
                with pytest.raises(seawall.RequestNotPermitted, match="store") as raised:
                    call()
                assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "url"),
    [
        (pydantic.PostgresDsn, "postgresql+asyncpg://app:secret@127.0.0.1:1/shop"),
        (pydantic.RedisDsn, "redis://:secret@127.0.0.1:1/0"),
        (pydantic.SecretStr, "postgresql://app:secret@127.0.0.1:1/shop"),
    ],
)
def test_a_url_may_be_a_value_of_pydantics(kind, url):
    with seawall.connect(kind(url)) as store, seawall.connect(url) as plain:
        assert store.description == plain.description


def refuse_to_use(store, feature):
    """Marks the feature's tables as those of a newer release."""
    store.ensure(Schema(feature, [[]] * 99))


@pytest.mark.parametrize("declared", ["before it opens", "after it opens", "in a redirection"])
def test_ping_checks_the_tables_of_what_was_declared(tmp_path, replace, declared):
    with seawall.connect(tmp_path / "s.db") as plain, seawall.connect(lambda: plain.path) as store:
        with seawall.connect(plain.path) as newer:
            refuse_to_use(newer, "leases")
        if declared == "after it opens":
            store.ping()
        if declared == "in a redirection":
            with redirect_stores(replace):
                seawall.LeaderElection("e", store := plain)
        else:
            seawall.LeaderElection("e", store)

        with pytest.raises(seawall.IncompatibleStore, match="leases tables"):
            store.ping()


def test_ping_checks_the_tables_of_shared_policies_once_there_is_one(tmp_path):
    with seawall.connect(tmp_path / "s.db") as newer, seawall.connect(newer.path) as store:
        refuse_to_use(newer, "shared")
        store.close()
        store.ping()

        assert store.shared
        with pytest.raises(seawall.IncompatibleStore, match="shared tables"):
            store.ping()


def test_a_lazy_store_shows_where_it_leads(tmp_path, clock):
    with seawall.connect(lambda: tmp_path / "s.db") as store:
        assert store.clock is store.shared.clock is SYSTEM_CLOCK
        assert (store.is_open, store.is_redirected) == (False, False)
        other = SqliteStore(str(tmp_path / "other.db"), clock=clock)
        with other, redirect_stores(lambda namespace: other):
            assert (store.shared.is_deferred, store.is_redirected) == (False, True)
            assert (store.label, store.clock, store.shared.clock) == (other.label, clock, clock)
        assert repr(store) == "<LazyStore a store that is not used yet>"

        store.ping()

        assert (store.is_open, repr(store)) == (True, f"<LazyStore {store.description}>")


@pytest.mark.parametrize("first_use", ["store", "policy"])
def test_shared_state_is_deferred_and_has_no_answers_until_the_first_use(tmp_path, first_use):
    with seawall.connect(lambda: tmp_path / "s.db") as store:
        shared = store.shared
        assert (shared.is_deferred, shared.answered_at, shared.active_at()) == (True, 0, 0)

        if first_use == "store":
            store.ping()
        else:
            shared.read("things", None, 10**10)
            assert shared.active_at() >= shared.answered_at == store.resolve().shared.answered_at
            store.forget_target()

        assert not shared.is_deferred


@pytest.mark.parametrize("end", ["close", "forget_target"])
def test_the_store_that_was_opened_is_closed(tmp_path, end):
    setting, log = Setting(), tmp_path / "s.db-wal"  # The last connection deletes the log.
    store = seawall.connect(setting)
    getattr(store, end)()
    setting.url = tmp_path / "s.db"
    opened = store.resolve()
    assert log.exists()

    getattr(store, end)()

    assert not log.exists()
    with store:
        assert (store.resolve() is opened) == (end == "close")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: {}["secret"], "^the store cannot be opened: KeyError$"),
        (lambda: None, "^the store cannot be opened: the function .* returned no URL"),
        (lambda: "/absent/s.db", "^the store sqlite:////absent/s.db is unavailable"),
    ],
)
def test_a_shared_policy_is_told_why_the_store_cannot_be_opened(function, message):
    with pytest.raises(seawall.StoreUnavailable, match=message):
        seawall.connect(function).shared.read("things", None, 10**10)


def test_a_child_that_is_forked_while_the_store_opens_can_open_it(tmp_path):
    def url():
        if not outcomes:
            outcomes.append(None)
            with ThreadPoolExecutor(1) as other:
                outcomes.append(other.submit(holds_after_fork, opens_at_once).result())
        return tmp_path / "s.db"

    def opens_at_once():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        return store.resolve()

    outcomes = []
    with seawall.connect(url) as store:
        store.ping()

    assert outcomes == [None, True]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_policies_send_what_is_pending_before_their_store_changes(tmp_path, replace, is_lazy):
    class Policy:
        def suspend(self):
            targets.append(store.description)

    file, policy, targets = tmp_path / "s.db", Policy(), []
    with seawall.connect((lambda: file) if is_lazy else file) as store:
        store.shared.on_close = weakref.WeakMethod(policy.suspend)
        with redirect_stores(replace):
            inside = store.description

        assert targets == [store.description, inside]


def test_a_redirected_redis_store_needs_no_server_and_still_refuses_queues(replace):
    closed = Script(None)
    with seawall.connect(f"redis://127.0.0.1:{free_port()}") as store, redirect_stores(replace):
        store.on_close = weakref.WeakMethod(closed.__call__)
        assert store.shared.count_keys("limiter", 10**10) == 0
        with pytest.raises(seawall.ConfigError, match="Use SQLite or PostgreSQL"):
            seawall.Queue("q", store)
        store.ping()
        store.close()
        assert closed.calls == 1

        seawall.connect("unused.db").execute("UPDATE {versions} SET version = 99")
        with pytest.raises(seawall.IncompatibleStore):
            store.ping()
