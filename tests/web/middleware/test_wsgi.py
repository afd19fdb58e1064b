import io
import sys
import threading
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import flask
import pytest
import sqlalchemy
from sqlalchemy.orm import scoped_session, sessionmaker

import seawall
from seawall import Bulkhead, CircuitBreaker, TimeLimiter
from seawall.web.middleware import WSGIMiddleware, problem_for
from tests.support.calls import eventually

TEXT = [("Content-Type", "text/plain")]


@pytest.fixture(params=[True, False], ids=["inline", "on another thread"])
def timer(request, clock):
    return TimeLimiter("site", inline=request.param, clock=clock)


def call(app, **environ):
    """Start a request under the standard library's checks of the protocol."""
    setup_testing_defaults(environ)
    sent = []

    def start_response(status, headers):
        sent.append(status)
        return sent.append

    return sent, validator(app)({"QUERY_STRING": "", **environ}, start_response)


def test_flask(wsgi, timer):
    app = flask.Flask(__name__)
    app.wsgi_app = WSGIMiddleware(app.wsgi_app, timer)
    app.register_error_handler(seawall.Rejected, problem_for)
    stock = CircuitBreaker("stock", initial_state="FORCED_OPEN")
    app.add_url_rule("/stock", "stock", stock(lambda: "1"))

    @app.post("/echo")
    def echo():
        return flask.stream_with_context(flask.request.form[name] for name in "ab")

    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert wsgi.serve(app).get("/echo", "POST", form, b"a=1&b=2").body == b"12"
    response = wsgi.get("/stock")
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert response.headers.get_all("Content-Type") == ["application/problem+json"]


@pytest.mark.parametrize("chunks_read", [0, 1, 9])
def test_the_body_is_closed_once_on_the_thread_that_made_it(timer, chunks_read):
    bulkhead, made, closed = Bulkhead("site", max_concurrent_calls=1), [], []

    class Body(io.BytesIO):
        def close(self):
            closed.append((threading.current_thread(), bulkhead.metrics.available_concurrent_calls))

    def app(environ, start_response):
        start_response("200 OK", TEXT)
        made.append((threading.current_thread(), Body(b"a\nb\nc\n")))
        return made[0][1]

    _, body = call(WSGIMiddleware(app, bulkhead, timer))
    for _ in range(chunks_read):
        next(body, None)
    body.close()

    assert closed == [(made[0][0], 0)]
    assert (made[0][0] is threading.current_thread()) == timer.settings.inline
    assert bulkhead.metrics.available_concurrent_calls == 1


def test_write_and_a_replaced_status(timer):
    def app(environ, start_response):
        start_response("200 OK", TEXT)
        try:
            raise ValueError
        except ValueError:
            write = start_response("400 Bad Request", TEXT, sys.exc_info())
        write(b"a")
        return [b"b"]

    sent, body = call(WSGIMiddleware(validator(app), timer))
    sent.extend(body)
    body.close()

    assert sent == ["400 Bad Request", b"a", b"b"]


def test_an_empty_body(timer):
    def app(environ, start_response):
        start_response("204 No Content", [])
        return []

    sent, body = call(WSGIMiddleware(app, timer))

    assert (sent, list(body)) == (["204 No Content"], [])
    body.close()


def test_an_abandoned_application_cannot_read_the_connection(clock):
    go_on, outcomes, connection = threading.Event(), [], io.BytesIO(b"the next request")

    def app(environ, start_response):
        clock.advance(1)
        go_on.wait(30)
        try:
            outcomes.append(environ["wsgi.input"].read(9))
        except OSError as error:
            outcomes.append(str(error))

    sent, body = call(
        WSGIMiddleware(app, TimeLimiter("site", clock=clock)), **{"wsgi.input": connection}
    )
    body.close()
    go_on.set()

    assert sent == ["504 Gateway Timeout"]
    assert eventually(lambda: outcomes) == ["the request has timed out"]
    assert connection.tell() == 0


def test_writes_that_a_request_leaves_open_are_logged_and_never_committed(tmp_path, clock, caplog):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/orders.db")
    session, breaker = scoped_session(sessionmaker(engine)), CircuitBreaker("site")

    def app(environ, start_response):
        session.execute(
            sqlalchemy.text("INSERT INTO orders VALUES (:path)"), {"path": environ["P"]}
        )
        if environ["P"] == "committed":
            session.commit()
        start_response("200 OK", TEXT)
        return [b"done"]

    guarded = WSGIMiddleware(app, breaker, TimeLimiter("site", clock=clock))
    with engine.connect() as other:
        other.exec_driver_sql("CREATE TABLE orders (path)")
        for path in ("left open", "committed"):
            setup_testing_defaults(environ := {"P": path})
            assert b"".join(guarded(environ, lambda *_: None)) == b"done"

        assert other.exec_driver_sql("SELECT path FROM orders").all() == [("committed",)]
    engine.dispose()
    assert (breaker.metrics.successful_calls, caplog.text.count("rolled back")) == (2, 1)
