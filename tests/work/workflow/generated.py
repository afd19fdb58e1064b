"""Workflows that are generated from a seed, out of every kind of step.

Their steps write to a ledger file, which stands for the services outside. Each effect has a *unit*:
the path from its first run down to its step and item. What a unit does depends only on the seed.

As a program, this is a host that forks a worker for each line that it reads. The line says at which
commit the worker dies.
"""

import itertools
import json
import os
import random
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import seawall
from seawall.work.storage.operations import Batch

COMPLETE_BY = 0.5
SIGNALS = ("paid", "packed")
LIMITS = ({}, {}, {"max_running": 2}, {"ordered": True}, {"max_running_per_partition": 1})


@dataclass
class Option:
    name: str
    waits: dict
    child: "Spec | None" = None


@dataclass
class StepSpec:
    options: list
    settings: dict = field(default_factory=dict)
    is_conditional: bool = False
    has_items: bool = False


@dataclass
class Spec:
    name: str
    steps: list

    def family(self):
        yield self
        for step in self.steps:
            if (child := step.options[0].child) is not None:
                yield from child.family()

    def waits_for(self, signal):
        options = [option for step in self.steps for option in step.options]
        return sum(option.waits.get("signal") == signal for option in options)


def generate(rng, name, depth=0):
    steps, has_pivot = [], False
    for number in range(rng.randint(2, 4) if depth == 0 else rng.randint(1, 2)):
        option = Option(f"s{number}", _waits(rng, f"s{number}"))
        step = StepSpec([option], is_conditional=rng.random() < 0.15, has_items=rng.random() < 0.35)
        if depth < 2 and rng.random() < 0.3:
            option.child = generate(rng, f"{name}-{number}", depth + 1)
        if step.has_items:
            step.settings["max_running"] = rng.choice([1, 2, 100])
        if not (has_pivot or step.has_items or option.child) and rng.random() < 0.15:
            step.settings["pivot"] = has_pivot = True
        elif rng.random() < 0.4:
            joins = steps and steps[-1].settings.get("group")
            step.settings["group"] = joins or f"g{number}"
        if not (step.has_items and option.child) and rng.random() < 0.3:
            waits = {} if step.has_items else _waits(rng, f"a{number}")
            step.options.append(Option(f"a{number}", waits))
        steps.append(step)
    return Spec(name, steps)


def _waits(rng, name):
    waits, luck = {}, rng.random()
    if luck < 0.3:
        waits["signal"] = rng.choice(SIGNALS)
    elif luck < 0.4:
        waits["approval"] = f"may {name}"
    if waits and rng.random() < 0.4:
        waits["timeout"] = rng.choice([0.02, 0.3])
    if rng.random() < 0.2:
        waits["delay"] = rng.choice([0.01, lambda ctx: "10ms"])
    return waits


class World:
    """The workflows of one seed, and their ledger. `trouble` scales how often a unit fails."""

    def __init__(self, seed, count, trouble, folder):
        self.seed, self.trouble, self.folder = seed, trouble, Path(folder)
        rng = random.Random(seed)
        self.roots = [generate(rng, f"w{number}") for number in range(count)]
        self.specs = {spec.name: spec for root in self.roots for spec in root.family()}

    def luck(self, *about):
        return random.Random(repr((self.seed, *about))).random()

    def is_needed(self, path, step):
        return not step.is_conditional or self.luck("when", path, step.options[0].name) < 0.6

    def indexes(self, path, step):
        if not step.has_items:
            return [None]
        return list(range(int(self.luck("each", path, step.options[0].name) * 4.5)))

    def ledger(self):
        path = self.folder / "ledger"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def declare(self, store):
        """Return all the workflows, by name."""
        workflows = {}
        for root in self.roots:
            for spec in reversed([*root.family()]):
                workflows[spec.name] = self._declare(spec, store, workflows)
        return workflows

    def _declare(self, spec, store, workflows):
        retry = seawall.Retry("generated", max_attempts=1000, wait_duration=0)
        limits = LIMITS[int(self.luck("limits", spec.name) * len(LIMITS))]
        workflow = seawall.Workflow(
            spec.name, store, complete_by=COMPLETE_BY, retry=retry, undo_retry=retry, **limits
        )
        for step in spec.steps:
            first, *alternatives = step.options
            settings = {"name": first.name, **first.waits, **step.settings}
            if step.is_conditional:
                settings["when"] = lambda ctx, step=step: self.is_needed(ctx.input, step)
            if step.has_items:
                settings["each"] = lambda ctx, step=step: self.indexes(ctx.input, step)
            if first.child is not None:
                declared = [workflow.child(workflows[first.child.name], input=_unit, **settings)]
            else:
                declared = [workflow.step(**settings)(self._do)]
            for each in alternatives:
                declared.append(declared[0].alternative(name=each.name, **each.waits)(self._do))
            for each, option in zip(declared, step.options, strict=True):
                if option.child is None and "pivot" not in step.settings:
                    each.undo(self._undo)
        return workflow

    def _do(self, ctx):
        unit, name = _unit(ctx), ctx.step
        [step] = [it for it in self.specs[ctx.workflow].steps if it.options[0].name[1:] == name[1:]]
        is_pivot, luck = "pivot" in step.settings, self.luck("do", unit) / self.trouble
        if step.has_items:  # The items and their alternatives share the step's signal.
            name = step.options[0].name
        facts = {"unit": unit, "key": ctx.key, "run": [ctx.workflow, ctx.run_id], "step": name}
        self._write("call", signal=ctx.signal, **facts)
        if luck < 0.05:
            raise seawall.PermanentError("declined")
        if 0.1 < luck < 0.2 and self._is_first(unit):
            raise seawall.Later("5ms")
        if 0.2 < luck < 0.22 and self._is_first(unit):
            time.sleep(COMPLETE_BY * 1.2)
        self._write("effect", pivot=is_pivot, **facts)
        if luck < 0.1 and not is_pivot:
            raise seawall.PermanentError("failed after its effect")
        if 0.3 < luck < 0.4 and self._is_first(unit):
            raise TimeoutError("the reply was lost")
        return unit

    def _undo(self, ctx):
        if self.luck("undo", _unit(ctx)) / self.trouble < 0.03:
            self._write("stuck", unit=_unit(ctx))
            raise seawall.PermanentError("the account is closed")
        self._write("undo", unit=_unit(ctx), key=ctx.step_key)

    def _is_first(self, unit):
        try:
            (self.folder / unit.replace("/", " ")).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _write(self, event, **facts):
        # One write to a file that is open for appending is whole, whenever its process dies.
        with (self.folder / "ledger").open("ab", buffering=0) as ledger:
            ledger.write(json.dumps({"event": event, **facts}).encode() + b"\n")


def unit_of(path, name, index):
    return f"{path}/{name}" + ("" if index is None else f"[{index}]")


def _unit(ctx):
    return unit_of(ctx.input, ctx.step, ctx.item)


def _die_at(commit, is_after):
    """End this process just before or just after that commit of journal entries."""
    send, commits = Batch.send, itertools.count(1)

    def deadly_send(batch, store, *arguments):
        class Intercepted:
            read_batch = store.read_batch

            def batch(self, statements, **options):
                writes = any("INSERT INTO {journal}" in sql for sql, _ in statements)
                is_fatal = writes and next(commits) == commit
                if is_fatal and not is_after:
                    os._exit(1)
                rows = store.batch(statements, **options)
                if is_fatal:
                    os._exit(1)
                return rows

        return send(batch, Intercepted(), *arguments)

    Batch.send = deadly_send


def _work(world, commit, is_after):
    host = os.getppid()
    _die_at(commit, is_after)
    with seawall.Worker(*world.declare(seawall.connect()).values(), grace=5):
        while os.getppid() == host and not (world.folder / "stop").exists():
            time.sleep(0.005)


if __name__ == "__main__":
    world = World(*json.loads(sys.argv[1]))
    seawall.connect().close()  # Loads the driver once, for all the workers.
    for line in sys.stdin:
        if not (pid := os.fork()):
            code = 2
            try:
                _work(world, *json.loads(line))
                code = 0
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(code)
        print(pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
