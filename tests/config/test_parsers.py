"""The duration, placeholder and key parsers, against text that is built from its meaning.

`pytest tests/config/test_parsers.py --hypothesis-profile=deep` searches for new faults.
"""

import os
from contextlib import suppress
from fractions import Fraction
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall import ConfigError, Registry
from seawall.config.placeholders import Placeholders, UnresolvedPlaceholder
from seawall.core.durations import DAY, SECOND, describe, to_nanos

A = "resilience4j.retry.instances.a"
UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND}


def soup(*pieces, most=10):
    """Text made of a parser's own tokens reaches far more of it than random characters do."""
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


DURATIONS = soup(*"PTDHMSWYpe019.,:+-_ \n\0", "PT", "ms", "00", "9" * 20, "\u0663", "\u017f", "nan")
PLACEHOLDERS = soup("${", "${", "}", "}", *":{$\\ab. \0\ud800", "${a}", "${b:", "1", "[0]", most=14)
KEYS = soup(
    *"..[]-_ a0\n\u00b2\u0130\ud800",
    *(".retry", ".bulkhead", ".instances", ".configs", ".default", ".a", "[a.b]", "[0]", ".tags"),
    *(".maxAttempts", ".retryExceptions", ".baseConfig", ".budget", ".shared", ".aspectOrder"),
    most=6,
)
VALUES = st.sampled_from([None, "", 2, -1, 1.5, True, "a", "default", "OSError", "${a}", [], ["a"]])


def exercise(source):
    """Load and use a source. Only a `ConfigError` may come of it."""
    with suppress(ConfigError):
        registry = Registry(source)
        registry.describe()
        registry.protect("a")


@given(st.decimals(0, 10**6, places=6), st.sampled_from(list(UNITS)), st.booleans())
def test_a_duration_with_a_unit_is_exact(amount, unit, loud):
    text = f"{amount:f}{unit.upper() if loud else unit}"

    assert to_nanos(text) == int(Fraction(amount) * UNITS[unit])


@given(*[st.integers(0, 9999)] * 3, st.decimals(0, 9999, places=6))
def test_an_iso_duration_is_exact_to_the_microsecond(days, hours, minutes, seconds):
    expected = days * DAY + (hours * 3600 + minutes * 60 + Fraction(seconds)) * SECOND

    assert to_nanos(f"P{days}DT{hours}H{minutes}M{seconds:f}S") == expected


@given(DURATIONS | DURATIONS.map("PT{}S".format) | DURATIONS.map("P{}D".format))
def test_any_duration_is_refused_or_can_be_shown_and_read_back(text):
    try:
        duration = to_nanos(text)
    except ValueError as error:
        assert str(error)
    else:
        assert to_nanos(describe(duration)) == pytest.approx(duration, rel=1e-3)


@given(DURATIONS | st.floats() | st.integers() | st.decimals() | st.timedeltas() | st.binary())
def test_any_value_for_a_duration_is_read_or_a_config_error(value):
    exercise({f"{A}.waitDuration": value})


@given(st.integers(0, 10**9), st.sampled_from([int, float, str, "{:_}".format, " +{} ".format]))
def test_a_bare_number_is_milliseconds_however_it_is_written(amount, spell):
    retry = Registry({f"{A}.waitDuration": spell(amount)}).retry("a")

    assert retry.settings.wait_duration == amount / 1000


def _templates(inner):
    """Pairs of a text and what it stands for, with SET in the environment."""
    return st.one_of(
        inner.map(lambda default: (f"${{UNSET:{default[0]}}}", default[1])),
        inner.map(lambda default: (f"${{SET:{default[0]}}}", "${value}")),
        inner.map(lambda each: (f"-{{{each[0]}}}", f"-{{{each[1]}}}")),
        st.tuples(inner, inner).map(lambda two: tuple(map("".join, zip(*two, strict=True)))),
    )


LEAVES = soup(*"a:/$ .", most=4).map(lambda text: (text, text)) | st.just(
    ("${${N:SET}}", "${value}")
)


@given(st.recursive(LEAVES, _templates, max_leaves=8))
def test_placeholders_give_what_they_were_built_from(template):
    text, meaning = template

    assert Placeholders([], {"SET": "${value}"}).resolve(text).text == meaning


@given(PLACEHOLDERS)
def test_a_placeholder_fails_without_quoting_the_environment(text):
    try:
        filled = Placeholders([], {"a": "hunter2"}).resolve(text).text
    except UnresolvedPlaceholder as error:
        assert "hunter2" not in str(error.args)
    else:
        assert "${" in text or filled == text


@given(PLACEHOLDERS, PLACEHOLDERS, PLACEHOLDERS, st.sampled_from(["maxAttempts", "tags.t"]))
def test_placeholders_that_refer_to_each_other_are_read_or_a_config_error(a, b, value, key):
    exercise({"a": a, "b": b, f"{A}.{key}": value})


@given(st.dictionaries(st.tuples(st.sampled_from(["seawall", "seawall.retry", A]), KEYS), VALUES))
def test_any_keys_are_read_or_a_config_error(entries):
    exercise({start + rest: value for (start, rest), value in entries.items()})


@given(KEYS.filter(str.isprintable), VALUES.map(str))
def test_any_variable_is_read_or_a_config_error(rest, value):
    name = f"resilience4j.retry{rest}".replace(".", "_").upper()
    with patch.dict(os.environ, {name: value}):
        exercise({A: {}})


@given(
    soup(*"aB1-_. \u00e9", most=6).filter(lambda name: name.strip(" .-_") == name != ""),
    st.sampled_from(["maxAttempts", "max-attempts", "max_attempts", "MAX_ATTEMPTS"]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_a_key_means_the_same_wherever_it_is_nested(name, setting, nested):
    parts = ["resilience4j", "retry", "instances", f"[{name}]" if "." in name else name]
    key, value = setting, 7
    for part, nest in zip(parts[::-1], nested, strict=True):
        key, value = (part, {key: value}) if nest else (f"{part}.{key}", value)

    assert Registry({key: value}).retry(name).settings.max_attempts == 7


@pytest.mark.parametrize("key", ["waitDuration", "maxAttempts", "tags.t"])
def test_a_number_too_long_to_quote_is_a_config_error(write, key):
    for source in ({f"{A}.{key}": -(10**4300)}, write(f"{A}.{key} = 0x{'f' * 5000}", "a.toml")):
        with pytest.raises(ConfigError, match=f"{key}: the number has more than 4,300 digits"):
            Registry(source)
