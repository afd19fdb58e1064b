import inspect
import subprocess
import sys

import pytest

import seawall

MODULES = ("checks", "clients", "events", "extend", "telemetry", "testing", "web")


def public_objects():
    for module in (seawall, *(getattr(seawall, name) for name in MODULES)):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def test_every_public_name_has_a_docstring():
    bare = []
    for name, value in public_objects():
        # A dataclass without one is given its signature instead.
        if not value.__doc__ or value.__doc__.startswith(f"{name.rpartition('.')[2]}("):
            bare.append(name)
        for member, function in inspect.getmembers(value) if isinstance(value, type) else ():
            code = getattr(function, "fget", function)
            ours = inspect.isfunction(code) and code.__module__.startswith("seawall")
            if ours and not member.startswith("_") and not inspect.getdoc(function):
                bare.append(f"{name}.{member}")

    # A constant and a type alias cannot be given one.
    assert bare == ["seawall.extend.REQUIRED", "seawall.extend.Steps"]


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Retyr"):
        _ = seawall.Retyr


def test_policies_and_their_configuration_need_nothing_that_only_posix_has():
    program = """
import asyncio, os, sys
for name in ("fcntl", "grp", "pwd", "resource", "termios", "pty", "syslog"):
    sys.modules[name] = None
for name in ("fork", "register_at_fork", "getuid", "geteuid", "killpg", "setpgrp"):
    delattr(os, name)
from seawall import *

kinds = ("retry", "circuitbreaker", "timelimiter", "bulkhead")
source = {f"seawall.{kind}.instances.a": {} for kind in kinds}
guard = Registry(source | {"seawall.ratelimiter.instances.a.limitRefreshPeriod": "1s"}).protect("a")
print(guard.call(len, "ab"), asyncio.run(guard.call_async(asyncio.sleep, 0, 3)))
"""

    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert (run.stdout, run.stderr) == ("2 3\n", "")
