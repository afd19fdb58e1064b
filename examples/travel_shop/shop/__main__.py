"""`python -m shop` runs the site, a worker and the fake partners in one process."""

import logging
import os
import secrets
import signal

import uvicorn

import seawall

from . import fake_partners

logging.basicConfig(format="%(levelname)s: %(message)s")
logging.getLogger("seawall").setLevel(logging.INFO)
port = int(os.environ.get("PORT", "8000"))
signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop gracefully, as on Ctrl-C.

with fake_partners.serving() as partners_url:
    # The shop reads its settings as it is imported.
    os.environ["SHOP_PARTNERS"] = partners_url
    if "SHOP_TOKEN" not in os.environ:
        os.environ["SHOP_TOKEN"] = token = secrets.token_urlsafe()
        print(f"The dashboard is at http://127.0.0.1:{port}/actuator/dashboard; token: {token}")

    from . import reports  # noqa: F401 - declares its schedule
    from .emails import emails
    from .trips import trip
    from .web import app

    with seawall.Worker(trip, emails):
        uvicorn.run(app, port=port, access_log=False)
