"""Real frameworks under real servers, each with two workers."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest

import seawall
from tests.support.actuator import BEARER, TOKEN, Scrape
from tests.support.calls import eventually
from tests.support.servers import free_port
from tests.support.tools import promtool_complaints

CALLS = "resilience4j_circuitbreaker_calls_seconds_count"
GUNICORN = "-m gunicorn --bind fd://FD --workers 2"
CONFIG = """
resilience4j:
  circuitbreaker.instances.pay: {minimumNumberOfCalls: 100000, slidingWindowSize: 100000}
  bulkhead.instances.pay: {maxConcurrentCalls: 25}
  retry.instances.pay: {maxAttempts: %d}
"""


class Service:
    """`command` follows `python`, with FD for the socket to serve. Or it serves at `PORT`."""

    def __init__(self, folder, stack, command, store=False):
        self.config, self.store = folder / "application.yml", folder / "store.db"
        self.config.write_text(CONFIG % 1)
        self.made = Counter()
        # Not under pytest's folder, which is too deep for the path of a socket.
        self.temporary = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd = listener.fileno()
            self.port = listener.getsockname()[1] if "FD" in command else free_port()
            env = {"CONFIG": self.config, "STORE": self.store if store else "", "PORT": self.port}
            env |= {"TOKEN": TOKEN, "TMPDIR": self.temporary, "HOME": self.temporary}
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    *command.replace("FD", str(fd)).replace("PORT", str(self.port)).split(),
                ],
                cwd=Path(__file__).parent / "apps",
                env={**os.environ, **{name: str(value) for name, value in env.items()}},
                pass_fds=[fd],
                start_new_session=True,
            )
        stack.callback(self.stop)
        self.http = stack.enter_context(
            httpx.Client(
                base_url=f"http://127.0.0.1:{self.port}",
                headers={**BEARER, "Connection": "close"},
                timeout=60,
                trust_env=False,
            )
        )

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def pay(self, query=""):
        answer = self.http.get("/pay" + query).json()
        self.made[answer["outcome"]] += 1
        return answer

    def pay_in_both(self, query=""):
        """Call until two workers have answered, and give the last answer of each."""
        answers = {}

        def both_answered():
            replies = list(pool.map(lambda _: self.http.get("/pay" + query).json(), range(8)))
            self.made.update(reply["outcome"] for reply in replies)
            answers.update({reply["pid"]: reply for reply in replies})
            return len(answers) >= 2

        with ThreadPoolExecutor(8) as pool:
            eventually(both_answered, timeout=90)
        return answers

    def each_worker_says(self, field):
        return {answer[field] for answer in self.pay_in_both().values()}

    def scrape(self):
        return Scrape(self.http.get("/actuator/prometheus").text)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda *arguments, **options: Service(tmp_path, stack, *arguments, **options)


@pytest.mark.parametrize(
    ("command", "calls_at_import"),
    [
        ("with_fastapi.py FD", 2),
        (f"{GUNICORN} with_flask:app --preload", 1),
        (f"{GUNICORN} with_django:app --preload --threads 4", 1),
    ],
    ids=["fastapi", "flask", "django"],
)
def test_totals_and_overrides_cover_both_workers(start, command, calls_at_import):
    service = start(command, store=True)
    eventually(lambda: service.scrape()("seawall_workers", status="answering") == 2, timeout=60)
    pids = set(service.pay_in_both())
    service.pay_in_both("?fails=1")

    for _ in range(3):
        service.pay()
        scrape = service.scrape()
        assert scrape(CALLS, kind="successful") == service.made["paid"] + calls_at_import
        assert scrape(CALLS, kind="failed") == service.made["OSError"]
    assert scrape("seawall_workers", status="answering") == 2
    assert scrape("resilience4j_bulkhead_max_allowed_concurrent_calls") == 50
    events = service.http.get("/actuator/circuitbreakerevents").json()["circuitBreakerEvents"]
    assert {event["errorMessage"] for event in events} == {
        f"OSError: refused in {pid}" for pid in pids
    }

    service.config.write_text(CONFIG % 2)
    assert service.http.post("/actuator/refresh").status_code == 200
    assert service.each_worker_says("attempts") == {2}

    service.http.post("/actuator/circuitbreakers/pay", json={"updateState": "FORCE_OPEN"})
    eventually(lambda: service.each_worker_says("outcome") == {"CallNotPermitted"})
    scrape = service.scrape()
    assert scrape("resilience4j_circuitbreaker_state", state="forced_open") == 1
    assert (
        scrape("resilience4j_circuitbreaker_not_permitted_calls_total")
        == service.made["CallNotPermitted"]
    )
    assert promtool_complaints(scrape.text) == ""


def test_totals_outlive_workers_that_are_recycled(start):
    service = start(f"{GUNICORN} with_flask:app --preload --max-requests 5")

    pids = {service.pay()["pid"] for _ in range(30)}

    assert len(pids) >= 6
    eventually(lambda: service.scrape()(CALLS, kind="successful") == 31)
    eventually(lambda: service.scrape() and len(list(service.temporary.glob("seawall-*/*/*"))) <= 6)
    assert service.scrape()(CALLS, kind="successful") == 31


def test_totals_do_not_fall_when_their_files_go_or_a_worker_freezes_or_dies(start):
    service = start(f"{GUNICORN} with_flask:app")
    victim, _ = service.pay_in_both()
    total = service.made["paid"] + 2
    assert service.scrape()(CALLS, kind="successful") == total

    (folder,) = service.temporary.glob("seawall-*")
    folder.rename(service.temporary / "cleaned-away")
    eventually(lambda: service.scrape()("seawall_workers", status="answering") == 2)
    assert service.scrape()(CALLS, kind="successful") == total

    os.kill(victim, signal.SIGSTOP)
    scrape = service.scrape()
    assert (scrape(CALLS, kind="successful"), scrape("seawall_workers", status="silent")) == (
        total,
        1,
    )

    os.kill(victim, signal.SIGKILL)
    eventually(lambda: service.scrape()("seawall_workers", status="answering") == 2, timeout=60)
    eventually(lambda: service.scrape()(CALLS, kind="successful") == total + 1)


def test_one_queue_worker_has_the_port_and_answers_for_all(start):
    service = start("-m seawall worker with_jobs --processes 2 --actuator PORT", store=True)

    def paid():
        with suppress(httpx.ConnectError):
            scrape = service.scrape()
            return scrape("seawall_workers", status="answering") == 2 and scrape(
                CALLS, kind="successful"
            )

    eventually(lambda: paid() == 2, timeout=60)
    with seawall.connect(str(service.store)) as store:

        @seawall.Queue("payments", store).task
        def charge():
            pass

        for job in [charge.enqueue() for _ in range(20)]:
            job.result(timeout=60)

    assert paid() == 22
    assert service.scrape()("seawall_queue_attempts_seconds_count", kind="successful") == 20
    assert service.scrape()("resilience4j_bulkhead_max_allowed_concurrent_calls") == 50

    workers = psutil.Process(service.process.pid).children()
    try:
        for worker in workers:
            worker.suspend()
        with pytest.raises(httpx.ReadTimeout):
            service.http.get("/actuator/health/liveness", timeout=0.5)
    finally:
        for worker in workers:
            worker.resume()


def test_a_master_that_has_the_port_answers_for_its_workers(start):
    service = start(f"{GUNICORN} --preload with_own_port:app")
    service.pay_in_both()

    url = f"http://127.0.0.1:{service.http.get('/port').text}/actuator/prometheus"
    scrape = Scrape(service.http.get(url).text)

    assert scrape("seawall_workers", status="answering") == 2
    assert scrape(CALLS, kind="successful") == service.made["paid"] + 1
