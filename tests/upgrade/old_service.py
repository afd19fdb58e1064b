"""A service that runs on the last release: `serve` until it is stopped, or `read` its store.

Both commands take the URL of its store, and that of its shared policies. They print JSON.
"""

import json
import sys
import threading
import time

import seawall
from tests.stores.released.application import Application
from tests.stores.released.write import reach_every_state, submit

WAIT = 0.3


def application(url, shared_url, **options):
    retry = seawall.Retry("soon", max_attempts=1000, wait_duration=WAIT)
    store, shared = seawall.connect(url), seawall.connect(shared_url)
    return Application(store, shared=shared, retry=retry, **options)


def serve(*urls):
    keys = {}
    app = application(*urls, is_troubled=True, on_call=keys.__setitem__)
    asked_to_stop = submit(app)

    def announce():
        try:
            reach_every_state(app, keys, asked_to_stop)
        finally:
            print(json.dumps({"keys": dict(keys), "source": seawall.__file__}), flush=True)

    threading.Thread(target=announce, daemon=True).start()
    seawall.Worker(app.mail, app.paused, app.order, concurrency=30, grace="100ms").run()


def read(*urls):
    app = application(*urls)
    time.sleep(WAIT)  # Each retry is then due, so no job changes its state by itself.
    app.order.start({}, id="pending")
    print(json.dumps(app.records()))


if __name__ == "__main__":
    {"serve": serve, "read": read}[sys.argv[1]](*sys.argv[2:])
