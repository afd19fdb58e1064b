"""What the workflow tests share."""

import threading

import seawall
from seawall.work import Workflow


def attempts(count, **settings):
    return seawall.Retry("quick", max_attempts=count, wait_duration=0, **settings)


class Shop:
    """Declares steps that write down their calls, and run what `does` has under their name."""

    def __init__(self, store):
        self.store = store
        self.calls, self.contexts, self.does = [], [], {}
        self.wrap = lambda fn: fn
        #: What a step waits for if it is to hang. It is set when the test ends.
        self.gate = threading.Event()

    def workflow(self, *steps, name="trip", **settings):
        settings = {"retry": attempts(1), "undo_retry": attempts(1), **settings}
        self.trip = Workflow(name, self.store, **settings)
        for step in steps:
            self.step(step)
        return self.trip

    def function(self, name):
        def call(ctx):
            self.contexts.append(ctx)
            self.calls.append(name)
            does = self.does.get(name, name.upper())
            if isinstance(does, BaseException):
                raise does
            return does(ctx) if callable(does) else does

        return self.wrap(call)

    def step(self, name, instead_of=None, undo=True, **settings):
        declare = self.trip.step if instead_of is None else instead_of.alternative
        step = declare(name=name, **settings)(self.function(name))
        if undo:
            step.undo(self.function(f"undo {name}"))
        return step

    def hang(self, ctx):
        self.gate.wait(60)
        return "late"

    def context(self, name, nth=0):
        pairs = zip(self.calls, self.contexts, strict=True)
        return [ctx for called, ctx in pairs if called == name][nth]

    def work(self, *more):
        seawall.Worker(self.trip, *more).run_until_idle(timeout=60)

    def run(self, input=None, **options):
        run = self.trip.start(input, **options)
        self.work()
        return run

    def worker(self, **settings):
        return seawall.Worker(self.trip, **{"grace": 0, **settings})


def kinds(run):
    return [entry.kind for entry in run.history()]
