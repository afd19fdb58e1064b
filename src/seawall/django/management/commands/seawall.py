"""`manage.py seawall ...`: runs the `seawall` command line inside a Django project.

For example, `manage.py seawall worker` runs the project's queues. The command uses the project's
own database as its *store*, where queues and workflows are kept, so it needs no URL.
"""

import argparse
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError

from seawall import cli
from seawall.cli.store_options import UNDER_MANAGE_PY


class Command(BaseCommand):  # type: ignore[misc]
    """Runs a `seawall` subcommand. Django's own options, such as `--settings`, go before it."""

    help = "Runs a seawall command, such as worker, queues or runs, on the project's store."
    requires_system_checks = ("seawall",)

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, help="The command and its options.")

    def handle(self, *args: str, **options: Any) -> None:
        # `call_command` may give other streams.
        stdout, stderr = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                status = cli.main(
                    args or ["--help"],
                    "manage.py seawall",
                    standalone_mode=False,
                    obj=UNDER_MANAGE_PY,
                )
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from error
        except click.Abort as error:
            raise CommandError("aborted") from error
        if isinstance(status, int) and status:
            raise SystemExit(status)
