"""Generated workflows on real worker processes, which die at their commits.

Meanwhile people send signals early, late and twice, answer approvals and cancel runs. The verdict
comes from the ledger that the steps write, and from what those people were told.
"""

import itertools
import json
import random
import select
import sqlite3
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest

from seawall import RunConflict, RunEnded
from seawall.work.workflow import list_runs
from tests.support.stores import on
from tests.work.workflow import generated
from tests.work.workflow.generated import SIGNALS, World, unit_of

NEVER = 0
# The test knows that a worker is dead, so it need not wait for the leases.
EXPIRE = "UPDATE {jobs} SET lease_until = 0 WHERE state = 'running' AND worker LIKE :worker"
UNFINISHED = """SELECT (SELECT count(*) FROM {jobs} WHERE state NOT IN ('succeeded', 'dead'))
    + (SELECT count(*) FROM {messages} WHERE taken_at IS NULL)"""


class Host:
    """Runs one worker at a time."""

    def __init__(self, model, stack):
        self.model, self.is_busy = model, False
        command = [sys.executable, generated.__file__, json.dumps(model.arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, env=model.site.env, **pipes))
        stack.callback(self.process.kill)

    def start(self, commit, is_after=False):
        print(json.dumps([commit, is_after]), file=self.process.stdin, flush=True)
        self.is_busy = True

    def is_free(self, timeout=0):
        if self.is_busy and select.select([self.process.stdout], [], [], timeout)[0]:
            pid, code = map(int, self.process.stdout.readline().split())
            assert code in (0, 1)
            self.model.crashes += code
            self.model.store.execute(EXPIRE, {"worker": f"%:{pid}:%"})
            self.is_busy = False
        return not self.is_busy

    def stop(self):
        (stop := self.model.world.folder / "stop").touch()
        assert self.is_free(timeout=60)
        stop.unlink()


class Model:
    """The people around the workflows of one seed, and what they expect."""

    def __init__(self, site, folder, seed, workflows, trouble=1):
        self.site, self.store, self.rng = site, site.connect(), random.Random(seed)
        self.arguments = [seed, workflows, trouble, str(folder)]
        self.world = World(*self.arguments)
        self.workflows = self.world.declare(self.store)
        self.runs, self.answered, self.crashes = [], set(), 0
        #: By workflow and run id, then by the signal's data: when it was accepted, or `None`.
        self.sent = defaultdict(dict)

    def start(self, spec, signals_first, may_cancel=True):
        workflow, run_id = self.workflows[spec.name], f"run-{len(self.runs)}"
        for name in SIGNALS:
            if spec.waits_for(name) and signals_first:
                self.answer(spec.name, run_id, name)
        deadline = self.rng.uniform(0.05, 1) if may_cancel and self.rng.random() < 0.1 else None
        choose = self.rng.choice
        options = {"partition": choose([None, "a", "b"]), "priority": choose([-1, 0, 0, 1])}
        options["delay"] = choose([0, 0, 0.05])
        self.runs.append(workflow.start(run_id, id=run_id, deadline=deadline, **options))

    def answer(self, workflow, run_id, name):
        """Answer once and never again, so that a run which misses it stays unfinished."""
        if (workflow, run_id, name) in self.answered:
            return
        self.answered.add((workflow, run_id, name))
        if name in SIGNALS:
            for _ in range(self.world.specs[workflow].waits_for(name) + self.rng.randrange(2)):
                self.signal(workflow, run_id, name)
            return
        run = self.workflows[workflow].get(run_id)
        with suppress(RunConflict):
            (run.approve if self.rng.random() < 0.85 else run.reject)(name)

    def signal(self, workflow, run_id, name):
        sent, send = self.sent[workflow, run_id], self.workflows[workflow].signal
        token = f"{name} {len(sent)}"
        with ExitStack() as stack:
            conn = stack.enter_context(self.connect()) if self.rng.random() < 0.2 else None
            try:
                send(run_id, name, token, key=token, conn=conn)
                is_accepted = True
            except RunEnded:
                is_accepted = False
            if conn is not None:
                conn.commit()
        sent[token] = time.time() if is_accepted else None
        if self.rng.random() < 0.5:
            repeated = self.rng.choice([*sent])
            send(run_id, repeated.split()[0], "a repeat", key=repeated)

    def connect(self):
        if self.site.kind == "sqlite":
            return closing(sqlite3.connect(self.store.path, timeout=60))
        return psycopg.connect(self.site.url)

    def answer_those_that_wait(self):
        for status in ("running", "waiting"):
            for run in list_runs(self.store, status=status, limit=1000):
                for name in run.awaiting:
                    if self.rng.random() < 0.5:
                        self.answer(run.workflow, run.id, name)

    def meddle(self):
        """Cancel or compensate a recent run or its child, or send it one more signal."""
        run = self.rng.choice(self.runs[-10:])
        if self.rng.random() < 0.3:
            run = self.rng.choice([run, *run.children()])
        names = [name for name in SIGNALS if self.world.specs[run.workflow].waits_for(name)]
        if self.rng.random() < 0.4:
            with suppress(RunConflict):
                run.compensate(by="customer")
        elif names and run in self.runs:
            self.signal(run.workflow, run.id, self.rng.choice(names))

    def settle(self, keep_working, timeout=120):
        give_up_at = time.monotonic() + timeout
        while self.store.read(UNFINISHED)[0][0]:
            assert time.monotonic() < give_up_at, self.describe_unfinished()
            keep_working()
            self.answer_those_that_wait()
            time.sleep(0.005)

    def describe_unfinished(self):
        jobs = self.store.read("SELECT id, state FROM {jobs} WHERE finished_at IS NULL")
        stuck = [run for run in self.runs if not run.status.is_final][:1]
        return f"unfinished: {jobs[:20]}\n" + "".join(map(timeline, stuck))

    def check(self):
        ledger = self.world.ledger()
        undone = {line["key"] for line in ledger if line["event"] == "undo"}
        by_run, keys = defaultdict(list), defaultdict(set)
        for line in ledger:
            by_run[line["unit"].split("/")[0]].append(line)
            if "key" in line:
                keys[line["unit"]].add(line["key"])
        assert [unit for unit in keys if len(keys[unit]) > 1] == [], "an effect has two keys"
        assert len(set().union(*keys.values())) == len(keys), "two effects share a key"
        for run in self.runs:
            self.check_run(run, by_run[run.id], undone)
        for (workflow, run_id), sent in self.sent.items():
            calls = [
                it for it in ledger if it["event"] == "call" and it["run"] == [workflow, run_id]
            ]
            check_signals(self.workflows[workflow].get(run_id), sent, calls)
        return Counter(str(run.status) for run in self.runs)

    def check_run(self, run, lines, undone):
        effects = [line for line in lines if line["event"] == "effect"]
        standing = {line["unit"] for line in effects if line["key"] not in undone}
        if run.status == "completed":
            expected = self.wholly_done(self.world.specs[run.workflow], run.id, standing)
            assert standing == expected, timeline(run)
        elif run.status == "compensated":
            assert standing == set(), timeline(run)
        else:
            # A person is asked only for a reason: an undo that fails, or a pivot.
            has_reason = any(line["event"] == "stuck" or line.get("pivot") for line in lines)
            assert run.status == "needs_attention" and has_reason, timeline(run)

    def wholly_done(self, spec, path, standing):
        """Return the units of a completed run. `standing` says only which alternatives it took."""
        expected = set()
        for step in (step for step in spec.steps if self.world.is_needed(path, step)):
            for index in self.world.indexes(path, step):
                first, *others = (unit_of(path, it.name, index) for it in step.options)
                if taken := standing.intersection(others):
                    expected |= taken
                elif (child := step.options[0].child) is not None:
                    expected |= self.wholly_done(child, first, standing)
                else:
                    expected.add(first)
        return expected


def check_signals(run, sent, calls):
    history = run.history()
    received = [entry.details["data"] for entry in history if entry.kind == "signal_received"]
    assert sorted(received) == sorted(sent), f"a signal is lost or doubled\n{timeline(run)}"
    taken = {(call["step"], call["signal"]) for call in calls if call["signal"] is not None}
    used = {token for _, token in taken}
    assert len(taken) == len(used) == len(dict(taken)), f"a signal is used twice\n{timeline(run)}"
    assert all(sent[token] for token in used), f"a rejected signal is used\n{timeline(run)}"
    for name in SIGNALS:
        # Signals and waits pair off in order. A wait may time out only if none is left for it.
        accepted = [at for token, at in sent.items() if at and token.startswith(name)]
        entries = [entry for entry in history if entry.details.get("signal") == name]
        expired = {entry.step: entry for entry in entries if entry.kind == "signal_expired"}
        tokens = iter(token for token in received if token.startswith(name))
        for step in (entry.step for entry in entries if entry.kind == "signal_requested"):
            if step in expired:
                assert not accepted or accepted[0] > expired[step].time, timeline(run)
            else:
                token, accepted = next(tokens, None), accepted[1:]
                assert dict(taken).get(step, token) == token, f"out of order\n{timeline(run)}"


def timeline(run):
    own = f"\n{run!r}\n{run.record().timeline()}\n"
    return own + "".join(map(timeline, run.children()))


def storm(site, folder, seed, workflows, runs):
    """Many runs on two workers, each of which dies within a few commits and is replaced."""
    model = Model(site, folder, seed, workflows)
    with ExitStack() as stack:
        hosts = [Host(model, stack) for _ in range(2)]

        def keep_working():
            for host in filter(Host.is_free, hosts):
                host.start(model.rng.randint(1, 10), model.rng.random() < 0.5)

        def settle_and_check():
            model.settle(keep_working)
            for host in hosts:
                host.stop()
            # A late result, which a worker writes as it stops, can open a run again.
            model.settle(keep_working)
            return model.check()

        for number in range(runs):
            model.start(model.world.roots[number % workflows], number // workflows % 3 == 0)
            keep_working()
            model.answer_those_that_wait()
            if number >= workflows:
                model.meddle()
            time.sleep(0.02)
        endings = settle_and_check()
        for run in model.runs[: runs // 2]:
            with suppress(RunConflict):
                run.compensate(by="customer")
        settle_and_check()
    return endings, model.crashes


@on("sqlite", pytest.param("postgres", marks=pytest.mark.chaos))
def test_generated_runs_are_done_undone_or_stuck_after_crashes(site, tmp_path):
    # This seed's workflows have every kind of step, and two steps that wait for one signal.
    endings, crashes = storm(site, tmp_path, seed=473, workflows=4, runs=12)

    assert endings["completed"] and endings["compensated"] and crashes


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(6))
def test_many_generated_runs(sql_site, tmp_path, seed):
    endings, crashes = storm(sql_site, tmp_path, 100 + seed, workflows=10, runs=100)

    print(dict(endings), crashes, "crashes")
    assert endings["completed"] and endings["compensated"] and crashes


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(4))
def test_a_crash_before_and_after_each_commit_of_a_run(sql_site, tmp_path, seed):
    model = Model(sql_site, tmp_path, 200 + seed, workflows=1, trouble=0.5)
    with ExitStack() as stack:
        host, survived = Host(model, stack), 0

        def keep_working():
            if host.is_free():
                host.start(NEVER)

        # Runs differ in length, so go on until several in a row have ended before their crash.
        for commit, is_after in ((n, it) for n in itertools.count(1) for it in (False, True)):
            crashes = model.crashes
            model.start(model.world.roots[0], commit % 3 == 0, may_cancel=False)
            host.start(commit, is_after)
            model.settle(keep_working)
            host.stop()
            model.settle(keep_working)
            host.stop()
            survived = 0 if model.crashes > crashes else survived + 1
            if survived == 4:
                break

    print(dict(model.check()), model.crashes, "crashes")
    assert model.crashes >= 2
