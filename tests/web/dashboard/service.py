"""A real service for the dashboard to show: a store, a registry, workers and an actuator."""

import os
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlencode

import seawall
from tests.support.actuator import TOKEN
from tests.support.fleet import fleet

READ_TOKEN = "read-token"
BACKLOG, DEAD_JOBS, RUNS, QUEUES, WORKERS = 1049, 300, 500, 35, 3
_WORKER = """
reports, order = seawall.Queue("reports", store), seawall.Workflow("order", store)
reports.task(name="report")(lambda: None).schedule(cron="0 2 29 2 *", name="leap-report")
order.step(name="ship", approval="manager", when=lambda ctx: ctx.input < 10)(lambda ctx: None)
with seawall.Worker(reports, order, release=hear()):
    say("started")
    hear()
"""


class Service:
    """One process of a service on the store at `url`. `options` are the actuator's.

    `page` is the dashboard's URL. Set it to go through a proxy, or another mount of `actuator`.
    """

    def __init__(self, url, namespace=None, **options):
        self.url, self.stack = url, ExitStack()
        self.store = self.stack.enter_context(seawall.connect(url, namespace=namespace))
        self.registry = self.stack.enter_context(seawall.Registry(store=self.store))
        self.health = seawall.Health()
        options = {"token": TOKEN, "read_token": READ_TOKEN, **options}
        self.actuator = seawall.web.Actuator(self.registry, health=self.health, **options)
        self.stack.callback(self.actuator.close)
        self.server = self.stack.enter_context(self.actuator.serve(0))
        self.page = f"{self.server.url}/actuator/dashboard"

    def address(self, view="", **filter):
        """Return a view's address, as it would stand in a ticket."""
        return f"{self.page}#/{view}" + (f"?{urlencode(filter)}" if filter else "")

    def visit(self, browser, view="", *, token=TOKEN, options=None, **filter):
        """Open a view as a new person who has signed in. `options` are for `Browser.open`."""
        return browser.open(self.address(view, **filter), token=token, **(options or {}))

    def breaker(self, name, **settings):
        return self.registry.add(seawall.CircuitBreaker(name, **settings))

    def dead_jobs(self, queue, calls, error=None):
        """Return jobs of the task `send` that have died, one for each argument in `calls`."""
        queue = seawall.Queue(queue, self.store)

        @queue.task(name="send", retry=seawall.Retry("once", max_attempts=1))
        def send(argument):
            raise error(argument) if error else ValueError(f"cannot send {argument}")

        jobs = send.enqueue_many([(each,) for each in calls])
        drain(queue)
        return jobs

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stack.close()


def drain(*sources):
    """Run queues and workflows until all their work has ended, or waits."""
    seawall.Worker(*sources).run_until_idle()


def fill(service):
    """Give a service the work of a bad night, and worker processes. Tests leave all this as it is.

    - `exports`: a backlog in three partitions, which no worker serves.
    - `mail`: dead jobs, of two kinds of error.
    - `region-0` and so on: many queues, with a dead job each.
    - `order`: runs with tags, of which the oldest ten wait for an approval.
    - `reports`: a queue with workers and a schedule, and nothing to do.
    """
    store, site = service.store, SimpleNamespace(env={**os.environ, "SEAWALL_STORE": service.url})
    service.workers = service.stack.enter_context(fleet(site, _WORKER, WORKERS))
    export = seawall.Queue("exports", store).task(name="export")(lambda number: None)
    export.options(key="first-export", partition="tiny").enqueue(0)
    export.options(partition="small").enqueue_many(range(1, 49))
    export.options(partition="large").enqueue_many(range(49, BACKLOG))

    def mail_error(number):
        return KeyError("no template") if number % 3 == 0 else ValueError(f"bad address {number}.")

    service.dead_mail = service.dead_jobs("mail", range(DEAD_JOBS), mail_error)

    def reject():
        raise seawall.PermanentError("closed")

    regions = [seawall.Queue(f"region-{number}", store) for number in range(QUEUES)]
    for region in regions:
        region.task(name="sync")(reject).enqueue()

    order = seawall.Workflow("order", store)
    order.step(name="ship", approval="manager", when=lambda ctx: ctx.input < 10)(lambda ctx: None)
    for number in range(RUNS):
        order.start(number, id=f"order-{number}", tags={"customer": f"c-{number % 100}"})
    drain(order, *regions)

    for number, worker in enumerate(service.workers):
        worker.say(f"1.{number}")
    assert [worker.hear() for worker in service.workers] == ["started"] * WORKERS
    return service


def every_view(service, rows=50):
    """Return an address of each view of a service that `fill` has filled. A list has `rows`."""
    lists = ("partitions", "jobs", "errors", "runs", "schedules", "workers", "audit")
    run = {"workflow": "order", "id": "order-7"}
    return [
        service.address(),
        service.address("queues", queue="exports" if rows < QUEUES else ""),
        *(service.address(view, limit=rows) for view in lists),
        service.address("job", id=service.dead_mail[0].id),
        service.address("children", **run),
        service.address("run", **run),
    ]
