"""Starts the shop, its background work and the dashboard."""

import secrets
import time
from contextlib import ExitStack, suppress
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console

from seawall import checks
from seawall.config import Registry
from seawall.demo.dashboard.background import BackgroundWork
from seawall.demo.dashboard.shop import DashboardShop
from seawall.health import Health
from seawall.stores import connect
from seawall.web.actuator import Actuator

_TICK = 0.05


def play(console: Console, port: int) -> None:
    """Run until interrupted."""
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="seawall-demo-"))
        store = stack.enter_context(connect(str(Path(folder, "shop.db"))))
        file = stack.enter_context(
            resources.as_file(resources.files(__package__) / "application.yml")
        )
        registry = stack.enter_context(Registry(file, store=store))
        health, token = Health(), secrets.token_urlsafe(24)
        actuator = Actuator(
            registry, health=health, token=token, tags={"application": "travel-shop"}
        )
        server = stack.enter_context(actuator.serve(port))
        shop, background = DashboardShop(registry, stack), BackgroundWork(store, stack)
        health.add("store", checks.store(store))
        health.add("disk", checks.disk(folder))
        health.add("hotels-api", shop.check("hotels"), timeout="3s", slow="1s", critical=False)
        health.add("payments-api", shop.check("payments"), critical=False, cache="5s")

        console.print(
            "A travel shop is calling four services on this machine, which fail in turn.\n"
            "Force a breaker open, retry a dead email, approve a flight, or settle a payout:\n\n"
            f"  {server.url}/actuator/dashboard#token={token}\n\nPress Ctrl+C to stop.",
            soft_wrap=True,
            markup=False,
        )
        before = time.monotonic()
        while True:
            time.sleep(_TICK)
            now = time.monotonic()
            shop.serve_customers(min(now - before, 1))
            background.take_orders()
            before = now
