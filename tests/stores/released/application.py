"""An application that runs unchanged on the release that wrote the fixture, and on this one.

With `is_troubled`, its handlers fail or hang, which leaves work in every state.
"""

import dataclasses
import json
import threading

import seawall

TEXT = 'it\'s é🌊 "quoted" \\ :name {braces}\n'
JOB_STATES = ("ready", "delayed", "running", "succeeded", "dead", "cancelled", "expired")


class Application:
    """`shared` is the store of its policies and overrides, if that is another."""

    def __init__(
        self, store, *, shared=None, retry=None, is_troubled=False, on_call=lambda name, key: None
    ):
        self.shared = shared or store
        self.store, self._is_troubled, self._on_call = store, is_troubled, on_call
        retry = retry or seawall.Retry("slow", max_attempts=3, wait_duration="10m")
        self.mail = seawall.Queue("mail", store, retry=retry, max_depth=1000)
        self.paused = seawall.Queue("paused", store)
        self.send = self.mail.task(name="send")(self._job())
        self.report = self.paused.task(name="report")(self._job())
        self.order = self._order(retry)
        # Its runs are stranded until a worker is given this version.
        self.old_order = seawall.Workflow("order", store, version=1)
        self.old_order.step(name="all")(self._step("all"))

    def policies(self):
        shared = {"store": self.shared, "store_timeout": "30s"}
        limit = {"limit_for_period": 100, "limit_refresh_period": "1000d", "timeout_duration": 0}
        limiters = [
            seawall.RateLimiter(name, algorithm=name, **limit, **shared)
            for name in ("atomic", "sliding_window", "token_bucket")
        ]
        breaker = seawall.CircuitBreaker("bank", wait_duration_in_open_state="1d", **shared)
        bulkhead = seawall.Bulkhead("export", max_concurrent_calls=3, lease="1d", **shared)
        return limiters, breaker, bulkhead

    def records(self):
        """Every job and run, as the public interface shows it, in plain JSON."""
        jobs = [job for q in (self.mail, self.paused) for s in JOB_STATES for job in q.jobs(s)]
        runs = [self.order.get(run.id).record() for run in self.order.runs()]
        found = {
            "jobs": {job.args[0]: dataclasses.asdict(job) for job in jobs},
            "runs": {run.id: dataclasses.asdict(run) for run in runs},
        }
        return json.loads(json.dumps(found))

    def _order(self, retry):
        order = seawall.Workflow("order", self.store, version=2, retry=retry, complete_by="1d")
        reserve = order.step(name="reserve", group="checks")(self._step("reserve"))
        reserve.undo(self._step("unreserve"))
        order.step(name="screen", group="checks")(self._step("screen"))
        order.step(name="review", approval="clerk", when=lambda ctx: "review" in ctx.input)(
            self._step("review")
        )
        pack = order.step(name="pack")(self._step("pack"))
        pack.alternative(name="pack_later")(self._step("pack_later"))
        once = seawall.Retry("once", max_attempts=1)
        order.step(name="charge", pivot=True, retry=once)(self._step("charge"))
        order.step(name="ship")(self._step("ship"))
        return order

    def _job(self):
        def job(name, trouble=None, *, note=""):
            return self._act(name, seawall.current_job().id, trouble)

        return job

    def _step(self, name):
        def step(ctx):
            return self._act(f"{ctx.run_id} {name}", ctx.key, ctx.input.get(name))

        step.__name__ = name
        return step

    def _act(self, name, key, trouble):
        self._on_call(name, key)
        if self._is_troubled:
            if trouble == "hang":
                threading.Event().wait()
            if trouble == "refuse":
                raise seawall.PermanentError(TEXT)
            if trouble == "time out":
                raise TimeoutError(TEXT)
        return {"by": name, "text": TEXT}
