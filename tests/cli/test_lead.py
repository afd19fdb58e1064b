import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import seawall
from seawall.election import watchdog
from tests.support.servers import until
from tests.support.stores import on

LEAD = [sys.executable, "-m", "seawall", "lead"]
# A grandchild that ignores SIGTERM, and writes its fence and pid.
STUBBORN = ["sh", "-c", "trap '' TERM; sleep 100 & echo $SEAWALL_FENCE $! >> started; wait"]
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows all descendants")

# After SIGTERM it cleans up until the file `finish` exists. It never outlives a test for long.
JOB = """
import os, signal, sys, time

how, until = sys.argv[1], time.monotonic() + 100
if how in ("daemon", "both") and os.fork():
    os._exit(0)
if how in ("session", "both"):
    os.setsid()
if how == "group":
    os.setpgid(0, 0)
signal.signal(signal.SIGTERM, lambda *_: open(f"asked-{os.getpid()}", "w").close())
with open("started", "a") as file:
    file.write(f"{os.environ['SEAWALL_FENCE']} {os.getpid()}\\n")
while time.monotonic() < until and not os.path.exists("finish"):
    time.sleep(0.02)
open(f"cleaned-{os.getpid()}", "w").close()
"""
EVERY_WAY = ("plain", "group", "session", "daemon", "both")


@pytest.fixture
def launch(site, tmp_path):
    processes = []

    def launch(*words):
        processes.append(subprocess.Popen([*LEAD, *words], env=site.env, cwd=tmp_path))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        process.wait()


def started(folder, count):
    def lines():
        path = Path(folder, "started")
        found = path.read_text().split("\n")[:-1] if path.exists() else []
        return len(found) >= count and [tuple(map(int, line.split())) for line in found]

    return until(lines)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return bool(state.strip()) and not state.strip().startswith(b"Z")


def run(site, *words, **options):
    return subprocess.run([*LEAD, *words], env=site.env, capture_output=True, text=True, **options)


@on("sqlite", "postgres")
def test_the_command_gets_its_fence_and_input_and_gives_its_status(site, store):
    done = run(site, "x", "--", "sh", "-c", "cat; echo $SEAWALL_FENCE; exit 7", input="fence ")

    assert (done.returncode, done.stdout) == (7, "fence 1\n")
    assert seawall.leaders(store) == []


@on("sqlite")
def test_a_missing_command_is_told(site):
    done = run(site, "x", "--", "no-such-program")

    assert done.returncode == 127
    assert "cannot run 'no-such-program'" in done.stderr


@on("postgres")
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_the_command_is_gone_before_a_successor_leads(site, store, launch, tmp_path, fault):
    leader = launch("x", "--lease", "2s", "--", *STUBBORN)
    *_, (_, pid) = started(tmp_path, 1)

    leader.send_signal(fault)

    with seawall.LeaderElection("x", store).lead(timeout=30):
        until(lambda: not alive(pid), seconds=2)


@on("sqlite")
def test_the_command_is_stopped_on_loss_and_started_again(site, store, launch, tmp_path):
    launch("x", "--lease", "2s", "--", *STUBBORN)
    started(tmp_path, 1)

    store.execute("UPDATE {leases} SET expires_at = 0")

    (first, pid), (second, _), *_ = started(tmp_path, 2)
    assert second > first
    until(lambda: not alive(pid))


@on("sqlite")
def test_a_signal_is_passed_on_and_the_lease_freed(site, store, launch, tmp_path):
    script = "trap 'exit 3' TERM; echo 1 1 >> started; sleep 100 & wait"
    leader = launch("x", "--holder", "me", "--", "sh", "-c", script)
    started(tmp_path, 1)
    assert json.loads(run(site, "--json").stdout)[0]["holder"] == "me"

    leader.terminate()

    assert leader.wait(20) == 3
    assert run(site, "x").stdout == "Nobody leads 'x'.\n"


@on("sqlite")
def test_a_command_that_outstays_its_grace_is_killed(site, launch, tmp_path):
    leader = launch("x", "--grace", "100ms", "--", *STUBBORN)
    [(_, pid)] = started(tmp_path, 1)

    leader.terminate()

    assert leader.wait(20) == 128 + signal.SIGKILL
    until(lambda: not alive(pid))


@on("sqlite")
def test_a_standby_runs_nothing(site, store, launch, tmp_path):
    with seawall.LeaderElection("x", store).lead():
        standby = launch("x", "--", *STUBBORN)
        time.sleep(0.7)
        standby.terminate()

        assert standby.wait(20) in (128 + signal.SIGTERM, -signal.SIGTERM)
    assert not (tmp_path / "started").exists()


@on("redis")
def test_redis_is_refused(site):
    done = run(site, "x", "--", "true")

    assert done.returncode == 1
    assert "repeat a fence" in done.stderr


@pytest.fixture
def script(tmp_path):
    """Returns a command whose shell starts one job in each given way, and dies of SIGTERM."""
    # A name that looks like the end of the name in /proc/PID/stat.
    python = tmp_path / "py) S 1 1 1"
    python.symlink_to(os.path.realpath(sys.executable))
    (tmp_path / "job.py").write_text(JOB)

    def script(ways=EVERY_WAY):
        jobs = "".join(f"'{python}' -S job.py {how} & " for how in ways)
        wait = "while [ ! -e exit ] && [ ! -e finish ]; do sleep 0.05; done"
        return ["sh", "-c", f"echo $PPID > watchdog; {jobs} {wait}; exit 7"]

    yield script
    (tmp_path / "finish").touch()


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as process:
        yield process
        process.kill()


def pids(folder, count=5):
    return [pid for _, pid in started(folder, count)[:count]]


def all_have(folder, mark, jobs):
    return all((folder / f"{mark}-{pid}").exists() for pid in jobs)


def signal_watchdog(folder, leader, number):
    process = watchdog.read_process(int((folder / "watchdog").read_text()))
    assert process.parent == leader.pid
    assert watchdog.signal_process(process, number)


@ON_LINUX
@on("sqlite")
@pytest.mark.parametrize("cause", ["signal", "exit"])
def test_the_term_is_kept_until_every_descendant_has_cleaned_up(
    site, store, launch, script, tmp_path, bystander, cause
):
    leader = launch("x", "--grace", "60s", "--", *script())
    jobs = pids(tmp_path)
    assert watchdog.signal_process(watchdog.read_process(jobs[0]), signal.SIGSTOP)

    leader.terminate() if cause == "signal" else (tmp_path / "exit").touch()

    until(lambda: all_have(tmp_path, "asked", jobs))
    with pytest.raises(subprocess.TimeoutExpired):
        leader.wait(0.3)
    assert len(seawall.leaders(store)) == 1
    (tmp_path / "finish").touch()
    assert leader.wait(20) == (128 + signal.SIGTERM if cause == "signal" else 7)
    assert all_have(tmp_path, "cleaned", jobs)
    assert (seawall.leaders(store), bystander.poll()) == ([], None)


@ON_LINUX
@on("sqlite")
@pytest.mark.parametrize("is_watchdog_paused", [False, True])
def test_descendants_that_outstay_the_grace_have_ended_when_the_term_does(
    site, store, launch, script, tmp_path, is_watchdog_paused
):
    leader = launch("x", "--lease", "5s", "--grace", "100ms", "--", *script())
    jobs = pids(tmp_path)
    if is_watchdog_paused:
        signal_watchdog(tmp_path, leader, signal.SIGSTOP)

    leader.terminate()

    until(lambda: not seawall.leaders(store))
    assert not any(map(alive, jobs))


@ON_LINUX
@on("sqlite")
def test_descendants_of_a_killed_leader_are_asked_to_stop_and_then_killed(
    site, store, launch, script, tmp_path
):
    leader = launch("x", "--lease", "3s", "--grace", "60s", "--", *script())
    jobs = pids(tmp_path)

    leader.kill()

    with seawall.LeaderElection("x", store).lead(timeout=30):
        until(lambda: not any(map(alive, jobs)), seconds=2)
    assert all_have(tmp_path, "asked", jobs)


@ON_LINUX
@on("sqlite")
def test_the_leader_stops_what_a_killed_watchdog_leaves(site, launch, script, tmp_path):
    leader = launch("x", "--grace", "1s", "--", *script(EVERY_WAY[:4]))
    jobs = pids(tmp_path, 4)

    signal_watchdog(tmp_path, leader, signal.SIGKILL)

    started(tmp_path, 5)
    assert all_have(tmp_path, "asked", jobs)
    assert not any(map(alive, jobs))


@ON_LINUX
@on("sqlite")
def test_a_child_that_the_leader_inherited_is_left_alone(site, tmp_path):
    lead = f"{sys.executable} -m seawall lead x -- true"
    script = f"(while [ ! -e finish ]; do sleep 0.05; done; touch survived) & exec {lead}"
    try:
        subprocess.run(["sh", "-c", script], env=site.env, cwd=tmp_path, check=True)
    finally:
        (tmp_path / "finish").touch()

    until((tmp_path / "survived").exists)


@ON_LINUX
def test_a_process_that_reuses_a_descendants_pid_is_neither_signalled_nor_followed(bystander):
    process, parent = watchdog.read_process(bystander.pid), watchdog.read_process(os.getpid())
    earlier = process._replace(started=process.started - 1)

    assert watchdog.is_child(process, parent)
    assert not watchdog.is_child(earlier, parent)
    assert not watchdog.is_child(process, parent._replace(started=parent.started - 1))
    assert not watchdog.signal_process(earlier, signal.SIGKILL)
    assert watchdog.signal_process(process, signal.SIGTERM)
    assert bystander.wait(20) == -signal.SIGTERM


@pytest.mark.parametrize("group", [-1, 0, 1])
def test_the_ids_that_stand_for_other_processes_are_refused(monkeypatch, group):
    monkeypatch.setattr(os, "killpg", lambda *_: pytest.fail("a signal was sent"))

    with pytest.raises(ValueError, match="did not start"):
        watchdog.signal_group(group, 0)


@pytest.mark.parametrize("own_group", [False, True])
def test_without_linux_the_process_groups_have_their_grace_period(script, tmp_path, own_group):
    program = (
        "import os, runpy, sys; names = runpy.run_path(sys.argv[1]);"
        "groups = names['GroupDescendants'](os.getpid());"
        "names['Watchdog'](int(sys.argv[2]), 60, 1, groups).run(sys.argv[3:])"
    )
    command = [sys.executable, "job.py", "group"] if own_group else script(["plain"])
    link, far_end = socket.socketpair()
    with link, far_end:
        process = subprocess.Popen(
            [sys.executable, "-c", program, watchdog.__file__, str(far_end.fileno()), *command],
            env={**os.environ, "SEAWALL_FENCE": "1"},
            cwd=tmp_path,
            pass_fds=[far_end.fileno()],
            start_new_session=True,
        )
        link.sendall(b"%d 0\n" % (time.monotonic_ns() + 100 * 10**9))
        jobs = pids(tmp_path, 1)

    until(lambda: all_have(tmp_path, "asked", jobs))
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    (tmp_path / "finish").touch()
    assert (process.wait(20), all_have(tmp_path, "cleaned", jobs)) == (0, True)
