"""The system's Firefox, driven by its Marionette protocol. Playwright needs a build of its own."""

import json
import socket
import subprocess
from contextlib import contextmanager, suppress

from tests.support.servers import free_port, until
from tests.support.tools import tool

ENTER = "\ue007"


class Firefox:
    """One window. Each message is JSON, after its length and a colon."""

    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.call("NewSession", capabilities={})
        self.call("SetTimeouts", implicit=30_000)

    def call(self, command, **parameters):
        """Run a WebDriver command, and return its value."""
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert error is None, error
        return result.get("value")

    def click(self, selector):
        self.call("ElementClick", id=self._find(selector))

    def type(self, selector, text):
        self.call("ElementSendKeys", id=self._find(selector), text=text)

    def evaluate(self, expression):
        return self.call("ExecuteScript", script=f"return {expression}", args=[])

    def wait_for(self, text):
        """Wait until the view has loaded and has `text`, and return all its text."""

        def loaded():
            shown = self.evaluate("document.querySelector('.view')?.innerText ?? ''")
            return text in shown and "Loading…" not in shown and shown

        return until(loaded, 30, 0.2)

    def _find(self, selector):
        (element,) = self.call("FindElement", using="css selector", value=selector).values()
        return element

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))


@contextmanager
def firefox(profile):
    """Run a headless Firefox. Without DNS, it can reach only the addresses that a test gives it."""
    port = free_port()
    (profile / "user.js").write_text(
        f'user_pref("marionette.port", {port});\nuser_pref("network.dns.disabled", true);\n'
    )

    def connect():
        with suppress(OSError):
            return socket.create_connection(("127.0.0.1", port), 90)

    command = [tool("firefox"), "--headless", "--marionette", "--profile", profile]
    with subprocess.Popen(command) as process:
        try:
            with until(connect, 90, 0.2) as link, link.makefile("rwb") as stream:
                yield Firefox(stream)
        finally:
            process.terminate()
