"""Runs the applications in apps/ under real servers."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.actuator import BEARER, TOKEN, Scrape
from tests.support.calls import eventually
from tests.support.servers import free_port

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
