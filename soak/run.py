"""One soak on one store."""

import asyncio
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

import httpx

import seawall
from examples.travel_shop.shop import fake_partners
from soak import fleet, invariants, partners
from soak.customers import RETENTION, Customers
from tests.support.servers import free_port, until


class Soak:
    """Runs the shop on one store, injects the faults and checks the invariants."""

    def __init__(self, engine, minutes, rate, seed):
        self.engine, self.seconds, self.rate = engine, minutes * 60, rate
        # Enough for the steady load, and too little for the backlog after an outage.
        self.quota = 4 * rate
        self.random = Random(seed)
        self.folder = Path(tempfile.mkdtemp(prefix=f"seawall-soak-{engine}-"))
        self.partners = partners.Unreliable(fake_partners.app, Random(seed + 1))
        self.ports = [free_port(), free_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.customers = Customers(self.urls, Random(seed + 2))
        self.faults = Counter()
        self.samples = []

    def run(self):
        """Returns the figures by quarter, and what is wrong."""
        with ExitStack() as stack:
            self._start(stack)
            self.began = time.monotonic()
            with ThreadPoolExecutor(2) as pool:
                troubles = [pool.submit(self._break_partners), pool.submit(self._break_fleet)]
                asyncio.run(self.customers.arrive(self.rate, self.seconds))
            for trouble in troubles:
                trouble.result()
            problems = list(self._leftovers())
        figures = invariants.quarters(self.samples)
        return figures, [*problems, *self._judge(), *invariants.growth(figures)]

    def _start(self, stack):
        self.site = stack.enter_context(fleet.site(self.engine, self.folder))
        env = {
            "SEAWALL_STORE": self.site.url,
            "SHOP_PARTNERS": stack.enter_context(fake_partners.serving(self.partners)),
            "SHOP_RETENTION": f"{RETENTION}s",
            "AIRLINE_QUOTA": str(self.quota),
        }
        commands = {}
        for n, port in enumerate(self.ports, 1):
            commands[f"web-{n}"] = f"uvicorn shop.web:app --port {port} --no-access-log"
            commands[f"worker-{n}"] = "seawall worker shop.trips shop.emails"
        self.processes = [
            stack.enter_context(fleet.Process(name, command, env, self.folder))
            for name, command in commands.items()
        ]
        until(self._serving, pause=0.2)

    def _serving(self):
        for process in self.processes:
            process.require_running()
        with suppress(httpx.TransportError), httpx.Client(trust_env=False) as client:
            return all(client.get(f"{url}/actuator/health").is_success for url in self.urls)

    @property
    def progress(self):
        return (time.monotonic() - self.began) / self.seconds

    def _note(self, target, fault):
        self.faults[f"{target.partition('-')[0]} {fault}"] += 1
        print(f"{time.strftime('%X')} {self.engine}: {target}: {fault}", file=sys.stderr)

    def _break_partners(self):
        while self.progress < 1:
            name, fault = self.random.choice(partners.NAMES), self.random.choice(partners.FAULTS)
            self._note(f"partner-{name}", fault)
            self.partners.failing = {name: fault}
            time.sleep(5)
            self.partners.failing = {}
            time.sleep(20)

    def _break_fleet(self):
        """One fault at a time, in shuffled rounds, with measurements in the calm between two."""
        measured, others = self.processes[:2], self.processes[2:]
        faults = [(each.name, each.kill) for each in measured]
        while self.progress < 1:
            for _ in range(5):
                time.sleep(2)
                usage = [each.usage() for each in (*measured, self.site)]
                self.samples.append((self.progress, usage[0] | usage[1] | usage[2]))
            if not faults:
                faults = [("store", fault) for fault in self.site.faults]
                faults += [
                    (each.name, how) for each in others for how in (each.kill, each.redeploy)
                ]
                frozen = self.random.choice(self.processes)
                faults += [(frozen.name, frozen.freeze), (others[1].name, others[1].kill)]
                self.random.shuffle(faults)
            target, fault = faults.pop()
            self._note(target, fault.__name__)
            fault()

    def _leftovers(self):
        with seawall.connect(self.site.url) as store:
            emails = seawall.Queue("emails", store)
            try:
                until(lambda: not any(map(emails.jobs, ("ready", "delayed", "running"))), 120, 1)
            except TimeoutError:
                yield "the e-mail queue did not drain"
            if dead := emails.stats().dead:
                yield f"{dead} e-mails are dead"
        for process in self.processes:
            process.require_running()
            if count := process.log.read_text().count("Traceback (most recent call last)"):
                yield f"{process.log} has {count} tracebacks"

    def _judge(self):
        yield from invariants.broken_orders(self.customers.orders, fake_partners.placed)
        yield from invariants.broken_reports(fake_partners.placed, self.seconds / 60)
        if failed := self.customers.replies[500]:
            yield f"{failed} requests got a 500"
        # Ten seconds touch eleven of the limiter's cycles, and one more is for calls in transit.
        if (calls := invariants.busiest(self.partners.airline_calls, 10)) > 12 * self.quota:
            yield f"the airline got {calls} calls in 10 s, with a quota of {self.quota} a second"
