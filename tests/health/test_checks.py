import http.server
import shutil
import socket
import sqlite3
import ssl
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from seawall import ConfigError, Health, checks


def result_of(check, timeout="20s"):
    health = Health()
    health.add("it", check, timeout=timeout)
    return health.run().checks["it"]


class Pages(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.send_response({"/missing": 404, "/moved": 302}.get(path, 200))
        self.send_header("Location", "/")
        self.end_headers()
        with suppress(OSError):
            while path == "/trickle" and not self.server.closing:
                self.wfile.write(b".")
                time.sleep(0.01)
            self.wfile.write(b" " * 65530 + f"héllo {self.headers['X-Key']}".encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def serve():
    servers = []

    def start(certificate=None):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pages)
        server.closing = False
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server.server_port

    yield start
    for server in servers:
        server.closing = True
        server.shutdown()
        server.server_close()


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def trust(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


def test_disk_reports_space_and_leaves_nothing(tmp_path):
    result = result_of(checks.disk(tmp_path, min_free="1.5 KiB"))

    assert (result.status, result.details["threshold"]) == ("UP", 1536)
    assert result.details["total"] == shutil.disk_usage(tmp_path).total
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("least", ["100000TB", "100%", 2**60])
def test_disk_short_of_space(tmp_path, least):
    assert " free, below " in result_of(checks.disk(tmp_path, min_free=least)).error


def test_disk_really_writes(tmp_path):
    resource = pytest.importorskip("resource")
    (file := tmp_path / "jobs.db").touch()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        checks.disk(tmp_path, writable=False)()
        for path in (tmp_path, file):
            with pytest.raises(OSError, match="too large"):
                checks.disk(path)()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_disk_of_a_file_is_the_disk_that_holds_it(tmp_path):
    (file := tmp_path / "jobs.db").write_text("jobs")
    (link := tmp_path / "link").symlink_to(file)

    for path in (file, link):
        result = result_of(checks.disk(path))
        assert (result.status, result.details["total"]) == ("UP", shutil.disk_usage(tmp_path).total)
    assert result_of(checks.disk(file, min_free="100%")).status == "DOWN"
    assert result_of(checks.disk(tmp_path / "missing")).status == "DOWN"
    assert (file.read_text(), len(list(tmp_path.iterdir()))) == ("jobs", 2)


@pytest.mark.parametrize("least", ["lots", "-1GB", "101%", None, "1XB", True, 0.1, "0.5", "2.5B"])
def test_disk_refuses_a_bad_size(least):
    with pytest.raises(ConfigError, match="min_free"):
        checks.disk(".", min_free=least)


def test_directory(tmp_path):
    mounted = checks.directory(tmp_path, contains=".mounted", writable=True)

    assert "FileNotFoundError" in result_of(checks.directory(tmp_path / "gone")).error
    assert result_of(mounted).error == "'.mounted' is missing"
    (tmp_path / ".mounted").touch()
    assert result_of(mounted).status == "UP"


def test_sql_opens_and_closes_a_connection():
    opened = []

    def connect():
        opened.append(sqlite3.connect(":memory:", check_same_thread=False))
        return opened[-1]

    assert result_of(checks.sql(connect)).status == "UP"
    assert "no such table" in result_of(checks.sql(connect, "SELECT 1 FROM orders")).error
    for connection in opened:
        with pytest.raises(sqlite3.ProgrammingError, match="closed"):
            connection.cursor()


def test_sql_leaves_an_open_connections_transaction_alone():
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.execute("CREATE TABLE t (a)")
    connection.execute("INSERT INTO t VALUES (1)")

    assert result_of(checks.sql(connection)).status == "UP"
    assert connection.in_transaction
    connection.close()
    assert result_of(checks.sql(connection)).status == "DOWN"


def test_tcp(serve, closed_port):
    assert result_of(checks.tcp("127.0.0.1", serve())).status == "UP"
    assert "ConnectionRefusedError" in result_of(checks.tcp("127.0.0.1", closed_port)).error


@pytest.mark.parametrize(
    ("path", "options", "error"),
    [
        ("/", {}, None),
        ("/", {"contains": "héllo k", "headers": {"X-Key": "k"}}, None),
        ("/", {"contains": "goodbye"}, "the response does not contain 'goodbye'"),
        ("/missing", {}, "the response has status 404"),
        ("/missing", {"status": 404}, None),
        ("/moved", {}, "the response has status 302"),
        ("/moved", {"status": (301, 302)}, None),
    ],
)
def test_http(serve, path, options, error):
    assert result_of(checks.http(f"http://127.0.0.1:{serve()}{path}", **options)).error == error


def test_http_latency_and_query(serve):
    url = f"http://127.0.0.1:{serve()}/"

    result = result_of(checks.http(url + "?sas=hunter2", slow="1us"))

    assert (result.status, result.details["url"]) == ("DEGRADED", url)


def test_http_gives_up_on_a_reply_that_trickles(serve):
    check, ended = (
        checks.http(f"http://127.0.0.1:{serve()}/trickle", contains="x"),
        threading.Event(),
    )

    def watched():
        try:
            check()
        finally:
            ended.set()

    assert result_of(watched, timeout="200ms").status == "DOWN"
    assert ended.wait(10)


def test_https_verifies(serve, authority, trust):
    url = f"https://127.0.0.1:{serve(authority.issue_cert('127.0.0.1'))}/"

    assert result_of(checks.http(url, context=trust)).status == "UP"
    assert "CERTIFICATE_VERIFY_FAILED" in result_of(checks.http(url)).error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: checks.http("127.0.0.1/health"), "starts with http"),
        (lambda: checks.http("http://me:hunter2@127.0.0.1/"), "in headers=, not in the URL$"),
        (lambda: checks.tcp("127.0.0.1", "80"), "port is '80'"),
        (lambda: checks.sql("postgresql://127.0.0.1/db"), "a function that opens one"),
        (lambda: checks.redis("127.0.0.1"), "starts with redis://"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "days", "status", "error"),
    [
        ("127.0.0.1", 90.5, "UP", None),
        ("127.0.0.1", 5.5, "DEGRADED", "the certificate expires in 5 days"),
        ("127.0.0.1", 1.5, "DOWN", "the certificate expires in 1 day"),
        ("127.0.0.1", -1, "DOWN", "certificate has expired"),
        (
            "other.test",
            90,
            "DOWN",
            "IP address mismatch, certificate is not valid for '127.0.0.1'.",
        ),
    ],
)
def test_certificate(serve, authority, trust, name, days, status, error):
    port = serve(authority.issue_cert(name, not_after=datetime.now(UTC) + timedelta(days)))

    result = result_of(checks.certificate("127.0.0.1", port, min_days=2, context=trust))

    assert (result.status, result.error) == (status, error)
    assert status != "UP" or result.details["daysLeft"] == 90


def test_certificate_by_server_name_and_from_an_unknown_authority(serve, authority, trust):
    port = serve(authority.issue_cert("pay.test"))

    def error(**options):
        return result_of(checks.certificate("127.0.0.1", port, **options)).error

    assert error(server_name="pay.test", context=trust) is None
    assert "Hostname mismatch" in error(server_name="shop.test", context=trust)
    assert "issuer" in error(server_name="pay.test")
