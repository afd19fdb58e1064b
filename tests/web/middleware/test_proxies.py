import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall.web.middleware.proxies import Proxies

TRUSTED = ["10.0.0.0/8", "fd00::/8", "unix"]


@pytest.mark.parametrize(
    ("peer", "forwarded", "client"),
    [
        ("192.0.2.9", "192.0.2.1", "192.0.2.9"),
        ("10.0.0.1", None, "10.0.0.1"),
        ("10.0.0.1", "192.0.2.1, 192.0.2.2, 10.0.0.2", "192.0.2.2"),
        ("10.0.0.1", "10.0.0.3,10.0.0.2", "10.0.0.3"),
        ("10.0.0.1", "192.0.2.1, unknown", "10.0.0.1"),
        ("10.0.0.1", "192.0.2.1:5000", "192.0.2.1"),
        ("fd00::1", "[2001:DB8:0::1]:5000", "2001:db8::1"),
        ("::ffff:10.0.0.1", "::ffff:192.0.2.1", "192.0.2.1"),
        ("", "192.0.2.1", "192.0.2.1"),
        ("testclient", "192.0.2.1", "None"),
    ],
)
def test_the_nearest_untrusted_sender_is_the_client(peer, forwarded, client):
    assert str(Proxies(TRUSTED, "X-Forwarded-For").client(peer, forwarded)) == client


def test_a_unix_socket_is_trusted_only_when_named():
    assert Proxies("10.0.0.1", "X-Forwarded-For").client(None, "192.0.2.1") is None


def test_the_forwarded_header():
    header = 'for=192.0.2.1, proto=https;For="[2001:db8::1]:47";by=_a, for=10.0.0.2;host=a'

    assert str(Proxies(TRUSTED, "Forwarded").client("10.0.0.1", header)) == "2001:db8::1"


@given(st.text() | st.text('for=";,[]:.10 '))
def test_nothing_that_the_client_sends_changes_who_it_is(invented):
    for header, added in [("X-Forwarded-For", "192.0.2.1"), ("Forwarded", "for=192.0.2.1")]:
        proxies = Proxies(TRUSTED, header)
        proxies.client("10.0.0.1", invented)

        assert str(proxies.client("10.0.0.1", f"{invented}, {added}")) == "192.0.2.1"
