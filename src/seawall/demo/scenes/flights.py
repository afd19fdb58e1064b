"""Two shops call flight services that fail in the same ways. Only one shop uses policies."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.live import Live

from seawall.config import Registry
from seawall.core.threads.start import start_thread
from seawall.demo.flights import view
from seawall.demo.flights.service import ServiceHealth
from seawall.demo.flights.shop import Shop
from seawall.policies.breaker.events import CircuitBreakerStateTransition

CONFIG = Path(view.__file__).with_name("application.yml")
ROUTES = ("AMS-LIS", "IST-OSL", "JFK-LHR", "NRT-SIN", "GRU-LIM")
# The service's condition, how many seconds it lasts, and the customers per second.
PHASES = (
    (ServiceHealth.HEALTHY, 2, 40),
    (ServiceHealth.FLAKY, 3, 40),
    (ServiceHealth.SLOW, 3, 40),
    (ServiceHealth.DEAD, 3, 40),
    (ServiceHealth.OVERLOADED, 4, 200),
    (ServiceHealth.CALM_AGAIN, 3, 40),
)
_MAX_THREADS = 600


def play(console: Console) -> None:
    registry = Registry(CONFIG)
    breaker = registry.circuit_breaker("flights")
    shops = (Shop("without seawall"), Shop("with seawall", registry))
    started = time.monotonic()

    def say(text: str, style: str = "") -> None:
        console.print(f"{time.monotonic() - started:5.1f} s  {text}", style=style)

    console.print("Two shops get the same customers, and each has its own flight service.")
    console.print("One guards its calls with the policies in")
    console.print(f"{CONFIG}\n", markup=False, soft_wrap=True)
    breaker.subscribe(
        lambda move: say(f"  breaker {move.to_state}", "dim"), CircuitBreakerStateTransition
    )
    with ExitStack() as stack:
        for shop in shops:
            start_thread("seawall-demo", shop.service.serve_forever)
            stack.enter_context(shop.service)
            stack.callback(shop.service.shutdown)
        if console.is_terminal:
            stack.enter_context(
                Live(
                    console=console,
                    get_renderable=lambda: view.live(shops, breaker.state, console.width),
                    refresh_per_second=10,
                    transient=True,
                )
            )
        threads = stack.enter_context(ThreadPoolExecutor(_MAX_THREADS))
        routes, due = itertools.cycle(ROUTES), time.monotonic()
        for condition, seconds, rate in PHASES:
            say(f"the flight service is {condition.value}")
            for shop in shops:
                shop.service.condition = condition
            # Customers arrive on schedule, whether or not the earlier ones have been served.
            for route in itertools.islice(routes, seconds * rate):
                time.sleep(max(due - time.monotonic(), 0))
                for shop in shops:
                    threads.submit(shop.serve, route, due)
                due += 1 / rate
    console.print(view.comparison(shops))
