"""Changes that a watcher must not apply, because an accident makes them as well as a person."""

import subprocess
import sys
from pathlib import Path

import pytest

from seawall import Registry, events
from tests.support.calls import eventually, record, types_of

WHOLE = {
    "application.yml": """\
resilience4j:
  retry:
    instances:
      pay:
        waitDuration: 1ms
        ignoreExceptions:
          - TimeoutError
          - KeyError
  ratelimiter:
    instances:
      pay:
        limitRefreshPeriod: 1h
        limitForPeriod: ${quota:50}
---
spring.config.activate.on-profile: default
resilience4j.retry.instances.pay.waitDuration: 2ms
quota: 2
""",
    "application.properties": """\
resilience4j.retry.instances.pay.waitDuration=1ms
resilience4j.retry.instances.pay.ignoreExceptions=TimeoutError,\\
  KeyError,\\
  ValueError
""",
    "application.toml": """\
[resilience4j.retry.instances.pay]
waitDuration = "1ms"
[resilience4j.bulkhead.instances.pay]
[resilience4j.retry.instances.other]
maxAttempts = 1
""",
}


def look(registry):
    """Does what the watcher does when a file has changed, and returns the events."""
    heard = []
    stop = registry.subscribe(heard.append, events.ConfigReloaded, events.ConfigReloadFailed)
    registry._reload_from_watcher()
    stop()
    return heard


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("first_wait", ["1ms", "9ms"], ids=["the same file", "a new version"])
def test_no_cut_at_the_end_of_a_line_goes_live(name, first_wait):
    Path(name).write_text(WHOLE[name])
    registry = Registry(name)
    before = registry.describe()
    lines = WHOLE[name].replace("1ms", first_wait).splitlines(keepends=True)

    for count in range(len(lines)):
        Path(name).write_text("".join(lines[:count]))
        look(registry)
        assert registry.describe() == before, count


def test_what_a_person_confirms_or_plainly_meant_is_applied(write):
    lines = [f"seawall.retry.instances.{name}.maxAttempts: 2" for name in "abcde"]
    registry = Registry(write("\n".join([*lines, "server.port: 80"])))

    def names_after(*kept):
        write("\n".join(kept))
        look(registry)
        return "".join(each.name for each in registry.policies())

    assert names_after(*lines) == "abcde"
    assert names_after(*lines[1:]) == "bcde"
    assert names_after(*lines[1:4]) == "bcde"
    registry.reload()
    assert names_after(*lines[1:3]) == "bcd"
    assert names_after(*lines[1:3], "# end") == "bc"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("application-prod.yml", "seawall.chaos.instances.q.enabled: false"),
        ("application.properties", "chaos=false"),
        ("extra.yml", "seawall.chaos.enabled: false"),
        ("tree/chaos", "false"),
    ],
)
def test_a_vanished_file_changes_nothing_until_a_reload_is_asked_for(write, name, text):
    path = write(
        """
        spring.config.import: optional:extra.yml, optional:configtree:tree/
        seawall.chaos.instances.q.enabled: ${chaos:true}
        """
    )
    write(text, name)
    with Registry(path, profiles="prod", watch="5ms") as registry:
        heard = record(registry, events.ConfigReloaded, events.ConfigReloadFailed)

        Path(name).unlink()
        eventually(lambda: heard)

        assert types_of(heard) == ["RELOAD_FAILED"] and "disappeared" in str(heard[0].error)
        assert not registry.chaos("q").settings.enabled
        registry.reload()
        assert registry.chaos("q").settings.enabled


def test_an_import_is_watched_from_before_it_exists(write):
    key = "seawall.retry.instances.a.maxAttempts"
    path = write(f"spring.config.import: optional:more/*/\n{key}: 2")

    with Registry(path, watch="5ms") as registry:
        for attempts in (5, 7):
            write(f"{key}: {attempts}", "more/one/application.yml")
            assert eventually(lambda n=attempts: registry.retry("a").settings.max_attempts == n)


def test_a_watchers_failed_reload_reaches_stderr_without_any_logging_set_up(write):
    write("seawall.retry.instances.a.maxAttempts: 3")
    write("seawall.retry.instances.a.maxAttemps: 1", "misspelt.yml")
    program = """if True:
        import os, threading, seawall
        failed = threading.Event()
        with seawall.Registry("application.yml", watch="5ms") as registry:
            registry.subscribe(lambda _: failed.set(), seawall.events.ConfigReloadFailed)
            os.replace("misspelt.yml", "application.yml")
            failed.wait(60)
    """

    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert run.stderr.count("reload failed") == 1
    assert "Did you mean maxAttempts?" in run.stderr
