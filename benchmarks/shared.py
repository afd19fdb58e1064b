"""What sharing a policy costs, beside `limits`, pybreaker and a bare Redis command.

Throwaway servers run on loopback, with one client thread. Rivals take turns for 25 rounds of 200
calls, and each is given its fastest round. Round trips are the sends that the calling thread makes.
For an outage, the server is frozen with SIGSTOP (SQLite is locked by another connection) and calls
go through a breaker, a limiter and a bulkhead together, with the default `store_timeout`.
Over a network, PostgreSQL is behind a relay with a round trip of 2 ms. A decision takes turns with
`SELECT 1` on a psycopg connection for 9 rounds of 50, and each is given its median round.
"""

import asyncio
import socket
import sqlite3
import statistics
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from unittest import mock

import limits
import psycopg
import pybreaker
import redis

import seawall
from benchmarks.harness import Figure, take_turns
from seawall.core.durations import SECOND
from seawall.policies.overrides import release_override, set_override
from seawall.policies.shared.member import MEMBER_LEASE
from tests.support.relay import Relay
from tests.support.servers import Postgres, Redis, until

CALLS, ROUNDS = 200, 25
NEVER_REACHED = 10**9


def nothing():
    pass


def micros(call, calls=CALLS):
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - started) / calls * 1e6


def fastest(rivals, rounds=ROUNDS):
    samples = take_turns({name: partial(micros, call) for name, call in rivals.items()}, rounds)
    return {name: min(each) for name, each in samples.items()}


def round_trips(call):
    senders, send = [], socket.socket.sendall

    def counted(*args):
        senders.append(threading.get_ident())
        return send(*args)

    with mock.patch.object(socket.socket, "sendall", counted):
        micros(call)
    return senders.count(threading.get_ident()) / CALLS


def limiter(store, algorithm="atomic", **settings):
    return seawall.RateLimiter(
        algorithm,
        store=store,
        algorithm=algorithm,
        limit_for_period=NEVER_REACHED,
        limit_refresh_period="10s",
        **settings,
    )


def beside_peers(url):
    store, client = seawall.connect(url), redis.Redis.from_url(url)
    storage, rate = limits.storage.RedisStorage(url), limits.parse(f"{NEVER_REACHED}/10 seconds")
    breaker_storage = pybreaker.CircuitRedisStorage(pybreaker.STATE_CLOSED, client)
    rivals = {
        "incr": partial(client.incr, "counter"),
        "limits": partial(limits.strategies.FixedWindowRateLimiter(storage).hit, rate, "a"),
        "moving": partial(limits.strategies.MovingWindowRateLimiter(storage).hit, rate, "b"),
        "pybreaker": pybreaker.CircuitBreaker(state_storage=breaker_storage)(nothing),
        "breaker": seawall.CircuitBreaker("b", store=store)(nothing),
        "keyed": limiter(store).for_key("user").acquire,
        **{
            each: limiter(store, each).acquire
            for each in ("atomic", "token_bucket", "sliding_window")
        },
    }
    took = fastest(rivals)

    def ratio(name, ours, theirs, **target):
        detail = f"{took[ours]:.1f} us and {took[theirs]:.1f} us"
        return Figure(name, took[ours] / took[theirs], detail, **target)

    yield Figure("Redis limiter, round trips", round_trips(rivals["atomic"]), at_most=1, at_least=1)
    yield ratio("  time / bare INCR", "atomic", "incr", at_most=1.25)
    yield ratio("  time / limits, fixed window", "atomic", "limits", at_most=1)
    yield ratio("  token bucket / bare INCR", "token_bucket", "incr", at_most=1.25)
    yield ratio("  by key / limits, fixed window", "keyed", "limits")
    yield ratio("  sliding window / limits, moving window", "sliding_window", "moving")
    yield Figure("closed Redis breaker, round trips", round_trips(rivals["breaker"]), at_most=0)
    yield ratio("  pybreaker's time / ours", "pybreaker", "breaker", at_least=10)


def on_each_store(engine, store):
    quota, bulkhead = limiter(store), seawall.Bulkhead("b", store=store)
    took = fastest({"limiter": quota.acquire, "bulkhead": bulkhead(nothing)}, rounds=3)

    async def task():
        for _ in range(50):
            await quota.acquire_async()

    async def tasks():
        started = time.perf_counter()
        await asyncio.gather(*(task() for _ in range(64)))
        return 64 * 50 / (time.perf_counter() - started)

    yield Figure(f"{engine}, limiter decision, us", took["limiter"])
    yield Figure("  decisions a second, 64 tasks", max(asyncio.run(tasks()) for _ in range(3)))
    yield Figure("  call through a bulkhead, us", took["bulkhead"])


def over_network(database):
    with Relay(database.port, rtt=0.002) as relay:
        url = relay.url(database.url)
        with (
            seawall.connect(url, namespace="far") as store,
            psycopg.connect(url, autocommit=True) as connection,
        ):
            rivals = {each.value: limiter(store, each).acquire for each in seawall.Algorithm}
            rivals["by key"] = limiter(store).for_key("user").acquire
            select = {"select": partial(connection.execute, "SELECT 1")}
            timed = {name: partial(micros, call, 50) for name, call in (rivals | select).items()}
            took = {name: statistics.median(each) for name, each in take_turns(timed, 9).items()}
    for name in rivals:
        yield Figure(
            f"PostgreSQL at 2 ms, limiter decision / SELECT 1, {name}",
            took[name] / took["select"],
            f"{took[name]:.0f} us and {took['select']:.0f} us",
            at_most=1.4,
        )


def in_outage(store, outage):
    breaker, bulkhead = seawall.CircuitBreaker("o", store=store), seawall.Bulkhead("o", store=store)
    call = seawall.Pipeline(breaker, limiter(store), bulkhead)(nothing)
    call()
    # A policy has a share in an outage only once its peers have counted it, or have expired.
    time.sleep(MEMBER_LEASE / SECOND + 2)
    with outage:
        first, *later = (micros(call, 1) / 1000 for _ in range(200))
    yield Figure("  first call in an outage, ms", first, "store_timeout is 250", at_most=300)
    yield Figure("  slowest of the next 199, ms", max(later), at_most=10)


def obedience(store):
    waits = []
    with seawall.Registry(store=store) as registry:
        breaker = registry.add(seawall.CircuitBreaker("held"))
        for change, state in ((set_override, "FORCED_OPEN"), (release_override, "CLOSED")) * 2:
            started = time.perf_counter()
            change(store, "held")
            until(lambda state=state: breaker.state == state, pause=0.001)
            waits.append(time.perf_counter() - started)
    return Figure("  an override is obeyed within, s", max(waits), at_most=2)


@contextmanager
def frozen(server):
    server.pause()
    yield
    server.resume()


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def run():
    with Redis() as cache, Postgres() as database, tempfile.TemporaryDirectory() as folder:
        yield from beside_peers(cache.url)
        yield from over_network(database)
        for engine, url, outage in (
            ("Redis", cache.url, frozen(cache)),
            ("PostgreSQL", database.url, frozen(database)),
            ("SQLite", f"{folder}/store.db", locked(f"{folder}/store.db")),
        ):
            with seawall.connect(url) as store:
                yield from on_each_store(engine, store)
                yield obedience(store)
                yield from in_outage(store, outage)
