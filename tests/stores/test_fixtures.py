"""The fixtures' servers recover between tests."""

import socket


def test_a_server_whose_port_was_taken_is_replaced(_running_server):
    old = _running_server("redis")
    old.kill()
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        taken.bind(("127.0.0.1", old.port))
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # So that Redis cannot bind.
        new = _running_server("redis")
    assert new.running and new.port != old.port
