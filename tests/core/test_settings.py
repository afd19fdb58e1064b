import dataclasses
import inspect
import math
import pickle
import typing
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall.core.durations import describe, to_nanos
from seawall.core.extras import needs_extra
from seawall.core.settings import Duration, Integer, Number, declared

POLICIES = [
    value
    for value in (getattr(seawall, name) for name in seawall.policies.__all__)
    if isinstance(value, type) and issubclass(value, seawall.Policy)
]
NUMERIC = [
    (policy, each.name)
    for policy in POLICIES
    for each in declared(policy.settings_type).values()
    if isinstance(each.validator, Duration | Number | Integer)
]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_constructors_typed_keywords_are_its_settings(policy):
    (keywords,) = typing.get_args(inspect.get_annotations(policy.__init__)["settings"])

    assert set(keywords.__annotations__) == set(declared(policy.settings_type))
    assert keywords.__required_keys__ == ({"key"} if policy is seawall.LastGood else set())


@pytest.mark.parametrize(("policy", "name"), NUMERIC)
def test_a_bad_number_names_the_setting_its_value_and_the_range(policy, name):
    expects = declared(policy.settings_type)[name].validator.expects

    for value in (-1, math.nan, math.inf, True, "soon", [1], 10**30):
        with pytest.raises(seawall.ConfigError) as raised:
            policy("pay", **{name: value})
        assert f"'pay': {name} is {value!r}, but must be {expects}" in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"max_atempts": 2}, "no setting 'max_atempts' .given 2.. Did you mean max_attempts"),
        ({"maxAttempts": 2}, "Did you mean max_attempts"),
        ({"max_attempts": None}, "max_attempts is None"),
        ({"max_attempts": 2.5}, "whole number from 1"),
        ({"wait_duration": "5"}, "such as '250ms'"),
        ({"fail_after_max_attempts": "no"}, "true or false"),
        ({"retry_exceptions": ["OSError"]}, "exception class"),
        ({"retry_exceptions": OSError()}, "exception class"),
        ({"retry_exception_predicate": OSError}, "plain function that takes .error."),
        ({"interval_bi_function": lambda attempt: 1}, "attempt, error_or_result"),
        ({"randomized_wait_factor": 1}, "below 1"),
        ({"wait_duration": 0, "enable_randomized_wait": True}, "at least 1ms"),
        ({"tags": {"team": 1}}, "text to text"),
        ({"clock": 5}, "a Clock"),
    ],
)
def test_other_mistakes_are_named_too(settings, complaint):
    with pytest.raises(seawall.ConfigError, match=complaint):
        seawall.Retry("r", **settings)


def test_a_policy_needs_a_name():
    with pytest.raises(seawall.ConfigError, match="name of a retry"):
        seawall.Retry(print)


def test_an_update_is_all_or_nothing_and_leaves_snapshots_alone():
    retry = seawall.Retry("r", max_attempts=4)
    before = retry.settings

    with pytest.raises(seawall.ConfigError):
        retry.update(max_attempts=5, wait_duration=-1)
    assert retry.settings == before
    retry.update(wait_duration="2m")

    assert (retry.settings.max_attempts, retry.settings.wait_duration) == (4, 120)
    assert before.wait_duration == 0.5
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.max_attempts = 9


@pytest.mark.parametrize(
    "spelling", [1.5, timedelta(seconds=1.5), "1500ms", "1.5s", " 1500 MS ", "PT1.5S", "1500000us"]
)
def test_every_spelling_of_a_duration(spelling):
    assert to_nanos(spelling) == 1_500_000_000


@pytest.mark.parametrize("text", ["", "s", "1", "1x", "1e3s", "P", "PT", "P1M", "P1Y2D", "\u0661s"])
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError):
        to_nanos(text)


@given(st.text("0123456789.+-PTDHMSWYsmun ,:", max_size=30) | st.text())
def test_any_text_is_a_duration_or_a_value_error(text):
    try:
        assert isinstance(to_nanos(text), int)
    except ValueError as error:
        assert str(error)


@given(st.integers(0, 10**16))
def test_a_described_duration_reads_back(duration):
    assert to_nanos(describe(duration)) == pytest.approx(duration, rel=1e-3)


@pytest.mark.parametrize(
    "error",
    [
        seawall.CallNotPermitted("open", policy="b", retry_after=1.5),
        seawall.QueueFull("full", policy="q"),
        seawall.TimeLimitExceeded("late", policy="t", limit=2),
        seawall.MaxRetriesExceeded("bad", policy="r", attempts=3),
        seawall.ConfigError("wrong"),
        seawall.StoreUnavailable("down"),
    ],
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))

    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_errors_that_hold_live_objects_survive_pickling_without_them():
    timeout = seawall.TimeLimitExceeded("late")
    timeout.abandoned = lambda: None

    assert pickle.loads(pickle.dumps(timeout)).abandoned is None
    assert pickle.loads(pickle.dumps(seawall.MaxRetriesExceeded(result=lambda: 0))).result is None


def test_a_missing_extra_names_the_install_command():
    missing = pytest.raises(seawall.MissingExtra, match=r"pip install '\.\[plot\]'")

    with missing, needs_extra("plot", "--plot"):
        __import__("not_installed_anywhere")
