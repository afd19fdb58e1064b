"""Writes the fixture: a store of each engine, as a crash of commit 4a7ab51 leaves it.

    git worktree add ../released 4a7ab51
    PYTHONPATH=../released/src python -m tests.stores.released.write

The files that it wrote stand for what users have stored, so they are never edited.
"""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import seawall
from seawall.policies.overrides import set_override
from tests.stores.released.application import TEXT, Application
from tests.support.servers import Postgres, program, until

FOLDER = Path(__file__).parent
UNDONE = {"pack": "refuse", "pack_later": "refuse"}
# The input of each run, and the status and the last call that it gets to.
RUNS = {
    "completed": ({"note": TEXT}, "completed", "ship"),
    "alternative": ({"pack": "refuse"}, "completed", "ship"),
    "compensated": (UNDONE, "compensated", "unreserve"),
    "in a group": ({"screen": "hang"}, "running", "screen"),
    "in a step": ({"pack": "hang"}, "running", "pack"),
    "to be retried": ({"pack": "time out"}, "running", "pack"),
    "in the pivot": ({"charge": "hang"}, "running", "charge"),
    "past the pivot": ({"ship": "hang"}, "running", "ship"),
    "waiting": ({"review": None}, "waiting", "screen"),
    "in an undo": ({**UNDONE, "unreserve": "hang"}, "compensating", "unreserve"),
    "undo gave up": ({**UNDONE, "unreserve": "refuse"}, "needs_attention", "unreserve"),
    "pivot in doubt": ({"charge": "time out"}, "needs_attention", "charge"),
    "stuck past the pivot": ({"ship": "refuse"}, "needs_attention", "ship"),
}


def submit(app):
    send = app.send
    send.options(key="taken").enqueue("succeeded", note=TEXT)
    send.enqueue("dead", "refuse")
    send.enqueue("to be retried", "time out")
    send.enqueue("running", "hang")
    asked_to_stop = send.enqueue("asked to stop", "hang")
    send.options(delay="10m").enqueue("due soon")
    send.options(delay="30d", priority=-3, key="far").enqueue("due in a month")
    send.options(delay="1h").enqueue("cancelled").cancel()
    send.options(delay="100ms", expires="200ms").enqueue("expired")
    app.paused.pause()
    app.report.enqueue("ready", note=TEXT)
    app.report.options(priority=5).enqueue("urgent")
    for name, (data, _, _) in RUNS.items():
        app.order.start(data, id=name, by="web")
    app.old_order.start({}, id="old version")
    time.sleep(0.3)
    return asked_to_stop


def reach_every_state(app, keys, asked_to_stop):
    """Call it while a worker runs what `submit` stored."""
    store = app.store
    for name, (_, status, last) in RUNS.items():
        until(lambda: f"{name} {last}" in keys and app.order.get(name).status == status)  # noqa: B023
    until(lambda: "asked to stop" in keys and app.mail.jobs("expired"))
    asked_to_stop.cancel()

    limiters, breaker, bulkhead = app.policies()
    for limiter in limiters:
        limiter.acquire(60)
    breaker.transition_to("OPEN")
    threading.Thread(target=bulkhead.call, args=(threading.Event().wait,), daemon=True).start()
    set_override(app.shared, "payments", by="operator", reason=TEXT)
    set_override(app.shared, "search", "DISABLED", duration="30d")
    for _ in range(2):
        with seawall.LeaderElection("resigned", store).lead():
            pass
    seawall.LeaderElection("lapsed", store, lease="1s").lead().__enter__()
    seawall.LeaderElection("held", store, lease="1d", holder="host:1").lead().__enter__()
    time.sleep(1)


def fill_and_crash(url, notes):
    keys = {}
    app = Application(seawall.connect(url), is_troubled=True, on_call=keys.__setitem__)
    asked_to_stop = submit(app)
    worker = seawall.Worker(app.mail, app.paused, app.order, concurrency=30)
    threading.Thread(target=worker.run, daemon=True).start()
    reach_every_state(app, keys, asked_to_stop)

    Path(notes).write_text(json.dumps(keys))
    os.kill(os.getpid(), signal.SIGKILL)


def write(engine, url, dump):
    with tempfile.NamedTemporaryFile() as notes:
        crashed = subprocess.run([sys.executable, "-m", __spec__.name, url, notes.name])
        assert crashed.returncode == -signal.SIGKILL
        keys = json.load(notes)
    with seawall.connect(url) as store:
        app = Application(store)
        app.order.start({}, id="pending")
        facts = {"written_at": time.time_ns(), "keys": keys, **app.records()}
    # Tracebacks name the folders of whoever runs this.
    folders = (Path(seawall.__file__).parents[1], FOLDER.parents[2], Path(os.__file__).parent)
    for name, text in (("sql", dump()), ("json", json.dumps(facts, indent=0, sort_keys=True))):
        for folder in folders:
            text = text.replace(f"{folder}/", "")
        (FOLDER / f"{engine}.{name}").write_text(text + "\n", "utf-8")


def dump_sqlite(file):
    with closing(sqlite3.connect(file)) as db:
        return "\n".join(db.iterdump())


def dump_postgres(url):
    command = [program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Comments, and commands that only psql knows.
    return re.sub(r"(?m)^(--|\\(un)?restrict).*\n+", "", dump)


def main():
    socket.gethostname = lambda: "host"
    if sys.argv[1:]:
        fill_and_crash(*sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        write("sqlite", f"{folder}/store.db", lambda: dump_sqlite(f"{folder}/store.db"))
    with Postgres() as server:
        write("postgres", server.url, lambda: dump_postgres(server.url))


if __name__ == "__main__":
    main()
