import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import seawall
from tests.support.servers import until
from tests.support.stores import on

LEAD = [sys.executable, "-m", "seawall", "lead"]
# A grandchild that ignores SIGTERM, and writes its fence and pid.
STUBBORN = ["sh", "-c", "trap '' TERM; sleep 100 & echo $SEAWALL_FENCE $! >> started; wait"]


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
