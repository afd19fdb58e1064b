"""Installs the servers that the tests start, unless they are there. Run with `make servers`."""

import os
import shutil
import subprocess
import sys

from tests.support.servers import CONDA_PREFIX, MissingServer, program

# The programs that will do, then the package in apt, Homebrew and conda-forge.
PACKAGES = [
    (("initdb",), "postgresql", "postgresql@17", "postgresql"),
    (("pgbouncer",), "pgbouncer", "pgbouncer", "pgbouncer"),
    (("redis-server", "valkey-server"), "redis-server", "redis", "redis-server"),
]


def missing():
    absent = []
    for programs, *packages in PACKAGES:
        try:
            program(*programs)
        except MissingServer:
            absent.append(packages)
    return absent


def commands(apt, brew, conda):
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    if shutil.which("apt-get") and all(map(shutil.which, as_root)):
        get = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        return [[*get, "update"], [*get, "install", "-y", "--no-install-recommends", *apt]]
    if shutil.which("brew"):
        return [["brew", "install", *brew]]
    for tool in filter(shutil.which, ("micromamba", "mamba", "conda")):
        verb = "install" if CONDA_PREFIX.exists() else "create"
        where = ["-p", str(CONDA_PREFIX), "--override-channels", "-c", "conda-forge"]
        return [[tool, verb, "-y", *where, *conda]]
    sys.exit(f"Found no apt-get, brew or conda. Install {', '.join(apt)} and put them on the PATH.")


if __name__ == "__main__":
    if absent := missing():
        for command in commands(*zip(*absent, strict=True)):
            print(*command, flush=True)
            if subprocess.run(command).returncode:
                sys.exit("The servers could not be installed.")
    if absent := missing():
        sys.exit(f"Still not found: {', '.join(packages[0] for packages in absent)}")
    print("PostgreSQL, PgBouncer and Redis are installed.")
