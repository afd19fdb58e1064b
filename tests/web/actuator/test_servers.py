"""Real frameworks under real servers, each with two workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

import seawall
from tests.support.actuator import Scrape
from tests.support.calls import eventually
from tests.support.tools import promtool_complaints
from tests.web.servers import CONFIG, GUNICORN

CALLS = "resilience4j_circuitbreaker_calls_seconds_count"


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


@pytest.mark.parametrize("options", ["--preload", "--worker-class gevent"])
def test_without_a_store_commands_reach_every_worker_present_and_future(start, options):
    service = start(f"{GUNICORN} with_flask:app {options}")
    pids = set(service.pay_in_both())

    def update(state):
        reply = service.http.post("/actuator/circuitbreakers/pay", json={"updateState": state})
        assert (reply.status_code, reply.json()["scope"]) == (200, "server")

    update("FORCE_OPEN")
    service.config.write_text(CONFIG % 2)
    assert service.http.post("/actuator/refresh").status_code == 200
    assert service.each_worker_says("outcome") == {"CallNotPermitted"}

    # The master, which forks the new workers, has heard of neither.
    for worker in psutil.Process(service.process.pid).children():
        worker.kill()
    answers = service.pay_in_both()
    assert not pids & set(answers)
    assert {(it["outcome"], it["attempts"]) for it in answers.values()} == {("CallNotPermitted", 2)}

    held = service.http.get("/actuator/overrides").json()["revisions"]["pay"]

    def release(by):
        body = {"name": "pay", "ifRevision": held, "by": by, "reason": "it is back"}
        return service.http.post("/actuator/actions/breaker/release", json=body).status_code

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(release, "abcdef")) == [200, *[409] * 5]
    assert service.each_worker_says("outcome") == {"paid"}
    for _ in range(4):
        entries = service.http.get("/actuator/audit").json()["entries"]
        assert [each["action"] for each in entries] == ["release", "refresh", "force-open"]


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
    assert service.scrape()("seawall_worker_concurrency") == 16
    eventually(
        lambda: service.http.get("/actuator/health/workers").json()["details"]["workers"] == 2
    )

    workers = psutil.Process(service.process.pid).children()
    try:
        for worker in workers:
            worker.suspend()
        eventually(lambda: all(each.status() == psutil.STATUS_STOPPED for each in workers))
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


def test_the_overview_lists_the_open_keys_of_both_workers(start):
    service = start(f"{GUNICORN} with_open_keys:app")

    def keys():
        policies = service.http.get("/actuator/dashboard/data").json()["policies"]
        return {int(each["key"]) for policy in policies for each in policy.get("openKeys", ())}

    eventually(lambda: len(keys()) == 2, timeout=60)
    assert keys() == {each.pid for each in psutil.Process(service.process.pid).children()}
