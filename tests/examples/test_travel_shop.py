"""The travel shop is an application that configures seawall as it is imported, so it runs apart."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.servers import free_port, until

SHOP = Path(__file__).parents[2] / "examples/travel_shop"


def test_its_own_tests_pass():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]

    result = subprocess.run(command, cwd=SHOP, capture_output=True, text=True, timeout=110)

    assert result.returncode == 0, result.stdout + result.stderr


def test_one_command_runs_it_on_either_store(sql_site):
    port = free_port()
    env = os.environ | sql_site.env | {"PORT": str(port), "SHOP_TOKEN": "operator"}
    order = {"city": "Lisbon", "email": "ada@example.org", "card": "tok_1"}

    def accepted():
        assert shop.poll() is None
        with suppress(httpx.TransportError):
            return client.put("/orders/17", json=order).status_code == 202

    with (
        subprocess.Popen([sys.executable, "-m", "shop"], cwd=SHOP, env=env) as shop,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
    ):
        try:
            until(accepted, pause=0.1)
            until(lambda: client.get("/orders/17").json()["status"] == "completed", pause=0.1)
            page = client.get("/actuator/dashboard", headers={"Authorization": "Bearer operator"})
            assert "<html" in page.text
            shop.terminate()
            assert shop.wait(60) == 0
        finally:
            shop.kill()
