import pytest

from seawall.web.http import ASGIHead, WSGIHead


def asgi(path="/", prefix="", headers=()):
    return ASGIHead(
        {
            "method": "GET",
            "root_path": prefix,
            "path": prefix + path,
            "query_string": b"a=1",
            "client": ("192.0.2.1", 5000),
            "headers": [(name.encode(), value.encode()) for name, value in headers],
        }
    )


def wsgi(path="/", prefix="", headers=()):
    keys = {name.upper().replace("-", "_"): value for name, value in headers}
    return WSGIHead(
        {
            "REQUEST_METHOD": "GET",
            "SCRIPT_NAME": prefix.encode().decode("latin-1"),
            "PATH_INFO": path.encode().decode("latin-1"),
            "QUERY_STRING": "a=1",
            "REMOTE_ADDR": "192.0.2.1",
            **{key if key.startswith("CONTENT_") else f"HTTP_{key}": keys[key] for key in keys},
        }
    )


@pytest.mark.parametrize("parse", [asgi, wsgi])
@pytest.mark.parametrize("prefix", ["", "/ops", "/café"])
@pytest.mark.parametrize(("sent", "path"), [("", "/"), ("/", "/"), ("/crème/1", "/crème/1")])
def test_both_protocols_give_the_same_request(parse, prefix, sent, path):
    head = parse(sent, prefix, [("X-Tenant", "a"), ("Content-Length", "3")])

    assert (head.method, head.prefix, head.path) == ("GET", prefix, path)
    assert (head.query, head.peer) == ("a=1", "192.0.2.1")
    assert head.headers == {"x-tenant": "a", "content-length": "3"}
    assert [head.header(it) for it in ("x-TENANT", "Content-Length", "Host")] == ["a", "3", None]


def test_an_asgi_path_loses_only_a_whole_prefix():
    assert ASGIHead({"method": "GET", "root_path": "/op", "path": "/ops/a"}).path == "/ops/a"


def test_repeated_headers_are_joined():
    head = asgi(headers=[("Accept", "a"), ("cookie", "b=1"), ("accept", "c"), ("cookie", "d=2")])

    assert head.headers == {"accept": "a,c", "cookie": "b=1; d=2"}
