"""The answer to each question about an error, alone, in a group, and after `register_error`."""

import socket
import ssl

import pytest

import seawall
from seawall.core.classify import predicates


class Own(Exception):
    pass


@pytest.fixture
def registered():
    """Returns an error of a new class that has this rule."""

    def build(**rule):
        seawall.register_error(cls := type("Own", (Exception,), {}), **rule)
        return cls()

    return build


def with_status(status):
    return {"status": lambda _: status}


@pytest.mark.parametrize(
    ("question", "error", "one_is_enough"),
    [
        ("is_transient", ConnectionResetError(), False),
        ("is_definite", with_status(404), False),
        ("is_rejection", seawall.Rejected("no"), False),
        ("is_network_error", ConnectionResetError(), False),
        ("is_connect_error", ConnectionRefusedError(), False),
        ("is_io_error", FileNotFoundError(), False),
        ("is_dns_error", socket.gaierror(), False),
        ("is_tls_error", ssl.SSLError(), False),
        ("was_never_sent", ConnectionRefusedError(), False),
        ("was_declined", with_status(500), False),
        ("is_permanent", seawall.PermanentError("no"), False),
        ("is_control_flow", {"control_flow": True}, True),
        ("forbids_retry", {"control_flow": True}, True),
        ("forbids_retry", seawall.PermanentError("no"), True),
        ("is_timeout", TimeoutError(), True),
        ("is_overload", TimeoutError(), True),
        ("is_overload", with_status(429), True),
        ("may_still_be_running", with_status(504), True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_whether_one_error_of_a_group_decides(registered, question, error, one_is_enough):
    ask = getattr(predicates, question)
    error = registered(**error) if isinstance(error, dict) else error

    assert (ask(error), ask(Own())) == (True, False)
    assert ask(ExceptionGroup("both", [error, Own()])) is one_is_enough


def test_a_gateways_error_is_not_the_services(registered):
    for status in (502, 504):
        assert not predicates.was_declined(registered(**with_status(status)))
    for status in (408, 502):
        assert not predicates.may_still_be_running(registered(**with_status(status)))


def test_a_group_has_the_status_of_all_its_errors_and_the_longest_wait(registered):
    a, b, c = (
        registered(**with_status(status), retry_after=lambda _, wait=wait: wait)
        for status, wait in ((503, 1), (503, 2), (429, None))
    )

    assert predicates.status_of(ExceptionGroup("same", [a, b])) == 503
    assert predicates.status_of(ExceptionGroup("mixed", [a, c])) is None
    assert predicates.requested_wait(ExceptionGroup("all", [a, b, c])) == 2


@pytest.mark.parametrize(
    ("rule", "facts"),
    [
        ({}, ""),
        (with_status(503), "transient"),
        (with_status(404), "definite no_effect"),
        ({**with_status(503), "definite": True}, "definite"),
        ({**with_status(503), "transient": False}, ""),
        ({**with_status(404), "transient": True}, "transient"),
        ({**with_status(404), "no_effect": False}, "definite"),
        ({"transient": lambda _: 1, "definite": True, "no_effect": True}, "transient no_effect"),
    ],
)
def test_an_explicit_answer_overrules_the_status(registered, rule, facts):
    error = registered(**rule)

    assert predicates.is_transient(error) is ("transient" in facts)
    assert predicates.is_definite(error) is ("definite" in facts)
    assert predicates.may_have_taken_effect(error) is ("no_effect" not in facts)


def test_a_rule_applies_to_a_subclass_that_has_been_classified_before():
    error = type("Child", (Own,), {})()
    before = predicates.is_transient(error)
    remove = seawall.register_error(Own, transient=True)
    during = predicates.is_transient(error)
    remove()

    assert (before, during, predicates.is_transient(error)) == (False, True, False)


def test_removing_a_rule_that_was_replaced_keeps_the_newer_one():
    remove_older = seawall.register_error(Own, definite=True)
    remove = seawall.register_error(Own, transient=True)
    remove_older()
    is_kept = predicates.is_transient(Own())
    remove()

    assert (is_kept, predicates.is_transient(Own())) == (True, False)


@pytest.mark.parametrize(
    ("cls", "rule"),
    [
        *[(Own(), {}), (int, {}), (Own, {"definite": 1}), (Own, {"status": 503})],
        (Own, {"transient": True, "definite": True}),
        (Own, {"transient": True, "control_flow": True}),
    ],
)
def test_a_bad_rule_is_refused(cls, rule):
    with pytest.raises(seawall.ConfigError, match="register_error"):
        seawall.register_error(cls, **rule)
