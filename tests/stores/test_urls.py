"""What each part of a store's URL means. No server is needed."""

import pytest
from redis.connection import Connection, SSLConnection

from seawall import ConfigError
from seawall.stores.postgres_options import connection_options
from seawall.stores.redis.url import read_url


@pytest.mark.parametrize(
    ("url", "hosts", "is_cluster", "service", "database"),
    [
        ("redis://", "localhost:6379", False, None, None),
        ("redis://a:1/2", "a:1", False, None, 2),
        ("redis://?host=a&port=1", "a:1", False, None, None),
        ("redis://a,a", "a:6379", False, None, None),
        ("redis://a, b:1/0", "a:6379 b:1", True, None, 0),
        ("redis+cluster://a", "a:6379", True, None, None),
        ("redis+sentinel://a,b:1/my%20db/3", "a:26379 b:1", False, "my db", 3),
    ],
)
def test_the_servers_of_a_redis_url(url, hosts, is_cluster, service, database):
    read = read_url(url)

    assert " ".join(map(str, read.hosts)) == hosts
    assert (read.is_cluster, read.service) == (is_cluster, service)
    assert read.server.options.get("db") == database


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis+socket://a", "may have only"),
        ("redis+sentinel://a", "lacks the name"),
        ("redis://a/x", "not a number"),
        ("redis://a,b/1", "only database 0"),
        ("redis://a:x", "not one that Redis accepts"),
        ("rediss://a?ssl=false", "turns it off"),
        ("redis://a?ssl=maybe", "neither true nor false"),
        ("redis://a?ssl_ca_certs=x", "its scheme is not rediss"),
        ("redis://a?socket_timeout=0", "positive number"),
        ("redis://a?socket_connect_timeout=inf", "positive number"),
        ("redis://a?socket_timeout=1&colour=red", "has colour, which"),
        ("redis://a?sentinel_password=x", "has sentinel_password, which"),
        ("redis://a?half+a+password=x", "not one that Redis accepts"),
    ],
)
def test_a_bad_redis_url_says_what_is_wrong(url, message):
    with pytest.raises(ConfigError, match=message):
        read_url(url)


@pytest.mark.parametrize(
    ("flags", "kind"), [("true 1 YES", SSLConnection), ("False 0 no", Connection)]
)
def test_the_ssl_option_of_a_redis_url(flags, kind):
    assert {read_url(f"redis://a?ssl={flag}").server.kind for flag in flags.split()} == {kind}


def test_redis_has_timeouts_and_a_url_cannot_change_how_replies_are_read():
    server = read_url("redis://:secret@a?socket_timeout=0.5&decode_responses=1&protocol=3").server

    assert server.options == {
        "password": "secret",
        "socket_connect_timeout": 2,
        "socket_timeout": 0.5,
        "socket_keepalive": True,
        "protocol": 2,
        "decode_responses": False,
        "retry_on_timeout": False,
    }
    assert repr(server) == "<Connector Connection>"


def test_sentinels_share_the_servers_timeouts_and_tls_but_not_its_password():
    url = "rediss+sentinel://me:secret@a/db/1?socket_timeout=5&ssl_cert_reqs=CERT_NONE"
    kind, options = read_url(url).sentinel
    assert (kind, options["ssl_cert_reqs"], options["socket_timeout"]) == (SSLConnection, "none", 5)
    assert (options["password"], options["ssl_check_hostname"]) == (None, False)

    kind, options = read_url(f"{url}&sentinel_ssl=no&sentinel_username=you").sentinel
    assert (kind, options["username"], options.get("db")) == (Connection, "you", None)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://a/db", {"host": "a", "port": None, "target_session_attrs": None}),
        ("postgresql://a:1,b/db", {"host": "a,b", "target_session_attrs": "read-write"}),
        ("postgresql://a,b/db?target_session_attrs=any", {"target_session_attrs": "any"}),
        ("postgresql://a/db?application_name=a+b", {"application_name": "a+b"}),
        ("postgresql+psycopg://a/db?application_name=a+b", {"application_name": "a b"}),
        ("postgresql+asyncpg://a/db?ssl=require", {"host": "a", "sslmode": "require"}),
        ("postgresql+psycopg:///db?host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("postgresql+psycopg:///db?host=a&host=b&port=3", {"host": "a,b", "port": "3"}),
        ("postgresql+psycopg:///db?host=a:1&host=b", {"host": "a,b", "port": "1,"}),
        ("postgresql+psycopg:///db?host=::1", {"host": "::1", "port": None}),
        ("postgresql://a/db?client_encoding=LATIN1", {"client_encoding": "UTF8"}),
    ],
)
def test_the_options_of_a_postgresql_url(url, expected):
    options = connection_options(url)

    assert {name: options.get(name) for name in expected} == expected


def test_postgresql_notices_a_lost_host_within_half_a_minute():
    options = connection_options("postgresql://a/db")
    idle, interval, count = (options[f"keepalives_{it}"] for it in ("idle", "interval", "count"))

    assert (options["connect_timeout"], idle + interval * count) == (5, 30)


def test_several_hosts_in_the_environment_also_mean_the_primary(monkeypatch):
    monkeypatch.setenv("PGHOST", "a,b")

    assert connection_options("postgresql:///db")["target_session_attrs"] == "read-write"


@pytest.mark.parametrize(("option", "is_checked"), [("", True), ("?ssl_check_hostname=no", False)])
def test_a_redis_certificate_must_name_the_host_unless_the_url_says_not(option, is_checked):
    assert read_url(f"rediss://a{option}").server.options["ssl_check_hostname"] is is_checked
