"""The watchdog of `seawall lead` by itself. The test takes the leader's end of the channel."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest

from seawall.election import watchdog
from tests.support.servers import until

COUNT_WAITS = """
import runpy, select, sys
waits, wait = [], select.select
select.select = lambda *arguments: waits.append(1) or wait(*arguments)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print(len(waits))
"""


def leading(signum=0):
    return b"%d %d\n" % (time.monotonic_ns() + 100 * 10**9, signum)


@pytest.fixture
def start(tmp_path):
    """Starts a watchdog that has `message` to read. Returns it and the leader's socket."""

    def start(message, *command, margin=60, python_options=()):
        channel, far_end = socket.socketpair()
        channel.settimeout(60)
        channel.sendall(message)
        arguments = map(str, (watchdog.__file__, far_end.fileno(), 60, margin, *command))
        with far_end:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", *python_options, *arguments],
                cwd=tmp_path,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
                stdout=subprocess.PIPE,
            )
        # The channel closes first, which stops the command.
        return stack.enter_context(process), stack.enter_context(channel)

    with ExitStack() as stack:
        yield start


def test_it_sleeps_while_the_command_runs(start):
    process, _ = start(leading(), "sleep", "0.2", python_options=("-c", COUNT_WAITS))

    assert int(process.communicate(timeout=60)[0]) < 20


@pytest.mark.parametrize("why", ["ended", "expired", "signalled"])
def test_the_command_does_not_start_if_the_latest_message_forbids_it(start, why):
    last = {"ended": b"0 0\n", "expired": b"1 0\n", "signalled": leading(signal.SIGTERM)}[why]

    # An attempt to start this command would report the status 127.
    process, channel = start(leading() + last, "./missing")

    assert (channel.recv(16), process.wait(60)) == (b"", 0)


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "kill -TERM $$"], b"143"), (["/"], b"126")],
    ids=["ended by a signal", "not a program"],
)
def test_the_status_is_the_one_that_a_shell_gives(start, command, status):
    _, channel = start(leading(), *command)

    assert (channel.recv(16), channel.recv(16)) == (status, b"")


def test_a_command_that_the_end_of_the_term_stops_has_no_status(start, tmp_path):
    process, channel = start(leading(), "sh", "-c", ": > started; exec sleep 100")
    until((tmp_path / "started").exists)

    channel.sendall(b"0 0\n")

    assert (channel.recv(16), process.wait(60)) == (b"", 0)


def test_more_messages_after_the_end_of_the_term_do_not_put_off_the_kill(start, tmp_path):
    script = "trap '' TERM; : > started; exec sleep 100"
    process, channel = start(leading(), "sh", "-c", script, margin=0.15)
    until((tmp_path / "started").exists)

    def has_exited():
        with suppress(ConnectionError):
            channel.sendall(b"0 0\n")
        return process.poll() is not None

    until(has_exited, 30)
    assert process.returncode == 0


def test_a_message_that_arrives_in_parts_is_read_whole(start):
    _, channel = start(b"0 0\n" + leading()[:-1] + b" " * 5000 + b"\n", "sh", "-c", "exit 7")

    assert channel.recv(16) == b"7"


def test_it_outlives_signals_and_passes_on_the_one_that_it_is_told_to(start, tmp_path):
    process, channel = start(leading(), "sh", "-c", ": > started; exec sleep 100")
    until((tmp_path / "started").exists)

    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        process.send_signal(signum)
    channel.sendall(leading(signal.SIGINT))

    assert (channel.recv(16), process.wait(60)) == (b"%d" % (128 + signal.SIGINT), 0)


def test_only_the_commands_own_status_is_reported_and_only_once(start, tmp_path):
    # The orphan ends first, and a child that ignores SIGTERM is left to be killed.
    script = """(sh -c 'echo $$ > orphan; exit 3' &)
        until [ -s orphan ] && ! kill -0 $(cat orphan) 2> /dev/null; do sleep 0.01; done
        trap '' TERM; sleep 100 & exit 7"""
    process, channel = start(leading(), "sh", "-c", script, margin=0)

    assert channel.recv(16) == b"7"
    channel.sendall(b"0 0\n")

    assert (channel.recv(16), process.wait(60)) == (b"", 0)


def test_it_sleeps_while_a_command_whose_leader_has_gone_cleans_up(start, tmp_path):
    script = "trap '' TERM; : > started; exec sleep 0.2"
    process, channel = start(leading(), "sh", "-c", script, python_options=("-c", COUNT_WAITS))
    until((tmp_path / "started").exists)

    process.send_signal(signal.SIGHUP)
    channel.close()

    assert int(process.communicate(timeout=60)[0]) < 20
