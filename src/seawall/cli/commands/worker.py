"""`seawall worker`: runs the jobs of the queues and workflows in the user's modules.

This module parses the options. `cli/worker_lifecycle.py` runs one process, and
`cli/worker_processes.py` keeps several running.
"""

import os
import re
from typing import Any

import click

from seawall.cli.user_modules import uses_django
from seawall.cli.worker_lifecycle import WorkerOptions, WorkerProcess
from seawall.cli.worker_modules import find_sources
from seawall.cli.worker_processes import supervise
from seawall.core.wording import counted
from seawall.work import Workflow, WorkflowChanged
from seawall.work.worker_run import WorkerSettings

_DEFAULTS = WorkerSettings()


def _address(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, int] | None:
    """Parse `[HOST:]PORT`."""
    if text is None:
        return None
    match = re.fullmatch(r"(?:(.+):)?([0-9]{1,5})", text)
    if match is None:
        raise click.BadParameter("give a port, or a host and a port such as 0.0.0.0:8081")
    return (match[1] or "127.0.0.1").strip("[]"), int(match[2])


def _size(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    """Parse a size such as `500MB` or `2GiB` into bytes."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmgt])(i?)b?", text.lower())
    if match is None or not float(match[1]):
        raise click.BadParameter("give a size with its unit, such as 500MB or 2GiB")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** " kmgt".index(match[2]))


@click.command("worker")
@click.argument("modules", metavar="MODULE[:NAME]...", nargs=-1)
@click.option(
    "-c",
    "--concurrency",
    type=int,
    default=_DEFAULTS.concurrency,
    show_default=True,
    help="The maximum number of jobs and steps that each process runs at once.",
)
@click.option(
    "-p",
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    help="The number of processes. With more than one, a process that dies is replaced.",
)
@click.option(
    "--grace",
    metavar="DURATION",
    default=f"{_DEFAULTS.grace:g}s",
    show_default=True,
    help="After SIGTERM, how long running jobs may take before they return to the queue.",
)
@click.option(
    "--max-jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Replace a process after this many attempts at jobs and steps.",
)
@click.option(
    "--max-memory",
    metavar="SIZE",
    callback=_size,
    help="Replace a process when it uses more memory than this, such as 500MB or 2GiB.",
)
@click.option(
    "--around",
    metavar="MODULE:NAME",
    help="A function that returns a context manager, which is entered around each attempt.",
)
@click.option(
    "--release",
    metavar="NAME",
    help="Your application's release, which `seawall workers` shows. Default: SEAWALL_RELEASE.",
)
@click.option("--until-idle", is_flag=True, help="Exit when there is nothing left to do.")
@click.option(
    "--check",
    is_flag=True,
    help="Run nothing. Exit with 1 if a workflow's steps have changed without a new version.",
)
@click.option(
    "--actuator",
    metavar="[HOST:]PORT",
    callback=_address,
    help="Serve MODULE's Actuator, for probes and metrics. The default HOST is 127.0.0.1.",
)
@click.option(
    "--store",
    metavar="URL",
    help="Sets SEAWALL_STORE, for a module that calls seawall.connect() without a URL.",
)
@click.option("--namespace", metavar="NAME", help="Sets SEAWALL_NAMESPACE, for the same purpose.")
def command(
    modules: tuple[str, ...],
    processes: int,
    grace: str,
    max_memory: int | None,
    around: str | None,
    until_idle: bool,
    check: bool,
    actuator: tuple[str, int] | None,
    store: str | None,
    namespace: str | None,
    **given: Any,
) -> None:
    """Run the queues and workflows of MODULE, such as myapp.jobs, or only the one called NAME.

    In a Django project, the default is all of them, and :NAME is the queue or workflow NAME.
    """
    if not (modules or uses_django()):
        raise click.UsageError("Missing argument 'MODULE[:NAME]...'.")
    if store is not None:
        os.environ["SEAWALL_STORE"] = store
    if namespace is not None:
        os.environ["SEAWALL_NAMESPACE"] = namespace
    duration = float(grace) if grace.replace(".", "", 1).isdecimal() else grace
    settings = WorkerSettings.build("worker", {**given, "grace": duration})
    options = WorkerOptions(modules, settings, until_idle, actuator, around, max_memory)
    if check:
        _check_workflows(modules)
    elif processes == 1:
        WorkerProcess(options, supervised=False).run()
    else:
        supervise(options, processes)


def _check_workflows(modules: tuple[str, ...]) -> None:
    """Compare each workflow's steps with those of its stored runs. It only reads the stores."""
    workflows = [each for each in find_sources(modules) if isinstance(each, Workflow)]
    problems = []
    for workflow in workflows:
        try:
            workflow.plan_version.check()
        except WorkflowChanged as error:
            problems.append(str(error))
    if problems:
        raise click.ClickException("\n".join(problems))
    click.echo(f"Checked {counted(len(workflows), 'workflow')}: none needs a new version.")
