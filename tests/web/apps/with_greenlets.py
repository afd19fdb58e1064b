"""A Flask application with middleware, a time limiter and a queue, for gunicorn's gevent worker."""

import os
import time

if os.environ.get("PATCH_FIRST"):
    from gevent import monkey

    monkey.patch_all()

import flask
import service

import seawall

queue = seawall.Queue("q", service.store)
note = queue.task(name="note")(lambda: None)
slow = seawall.TimeLimiter("slow", timeout_duration="50ms")(lambda: time.sleep(60))
app = flask.Flask(__name__)
app.register_error_handler(seawall.TimeLimitExceeded, seawall.web.problem_for)
app.add_url_rule("/slow", "slow", slow)
app.add_url_rule("/pay", "pay", lambda: note.enqueue() and service.answer())
limits = seawall.Bulkhead("site"), seawall.TimeLimiter("site", timeout_duration=60)
app.wsgi_app = service.actuator.wrap_wsgi(seawall.web.WSGIMiddleware(app.wsgi_app, *limits))
