"""The entry point of the `seawall` command."""

import os
import signal
import sys


def main() -> None:
    # The kernel drops a signal for which a container's first process has no handler. So it gets
    # one before the slow imports.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    from seawall import cli

    cli.main(prog_name="seawall")


if __name__ == "__main__":
    main()
