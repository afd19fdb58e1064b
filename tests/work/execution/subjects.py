"""A job, a step and an undo behind one interface, so that one test covers all three."""

import functools
import inspect

import seawall


def attempts(count, **settings):
    return seawall.Retry("quick", max_attempts=count, wait_duration="1ms", **settings)


class JobSubject:
    """`declare(fn)` takes a function of one value. `submit(value)` returns a handle for it."""

    #: The attempts that it gets by default, for an error that is not transient.
    few = 5

    def __init__(self, store, name="subject"):
        self.store, self.name = store, name

    def declare(self, fn, **settings):
        self.source = seawall.Queue(self.name, self.store)
        self._task = self.source.task(name="call", **settings)(fn)
        return self

    def submit(self, value=None):
        return self._task.enqueue(value)

    def outcome(self, job):
        """One of "done", "failed" and `None`."""
        return {"succeeded": "done", "dead": "failed"}.get(job.state)

    def error(self, job):
        return job.record().error

    def attempts(self, job):
        return job.record().attempts

    def worker(self, *others, **settings):
        return seawall.Worker(self.source, *others, **{"grace": 0, **settings})

    def run(self, value=None):
        handle = self.submit(value)
        self.worker().run_until_idle(timeout=60)
        return handle


class StepSubject(JobSubject):
    few, about = 3, "step"

    def declare(self, fn, **settings):
        self.source = seawall.Workflow(self.name, self.store)
        self.source.step(name="call", **settings)(_given_the_input(fn))
        return self

    def submit(self, value=None):
        return self.source.start(value)

    def outcome(self, run):
        return {"completed": "done", "compensated": "failed"}.get(run.status)

    def error(self, run):
        return run.record().errors[-1]

    def attempts(self, run):
        started = [each for each in run.history() if each.kind == f"{self.about}_started"]
        return started[-1].details["attempt"]


class UndoSubject(StepSubject):
    few, about = 5, "undo"

    def declare(self, fn, **settings):
        self.source = seawall.Workflow(self.name, self.store)

        @self.source.step
        def call(ctx):
            raise seawall.PermanentError("undo me")

        call.undo(**settings)(_given_the_input(fn))
        return self

    def outcome(self, run):
        return {"compensated": "done", "needs_attention": "failed"}.get(run.status)


SUBJECTS = {"job": JobSubject, "step": StepSubject, "undo": UndoSubject}


def _given_the_input(fn):
    async def coroutine(ctx):
        return await fn(ctx.input)

    wrapper = coroutine if inspect.iscoroutinefunction(fn) else lambda ctx: fn(ctx.input)
    return functools.update_wrapper(wrapper, fn)
