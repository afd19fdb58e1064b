"""Every way that Spring lets a team write the same thing."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall import ConfigError, Registry, SlidingWindowType
from tests.support.configs import config, listed, refusal

SAME = {
    "nested.yml": """
        resilience4j:
          retry:
            instances:
              pay-API:
                maxAttempts: 5  # 재시도 횟수, tentatives précédentes
                waitDuration: 1500
                retryExceptions:
                  - KeyError
                  - OSError
        """,
    "dotted.yaml": """
        management.metrics.enable.resilience4j.retry.calls: true
        spring.datasource: {url: "${NOT_SET}", password: {{ template }}}
        resilience4j.retry:
          backends.pay-API.max-attempts: "5"
          instances:
            pay-API: {wait_duration: PT1.5S, retry-exceptions: "KeyError, OSError"}
        """,
    "anchors.yml": """
        errors: &errors [KeyError, OSError]
        usual: &usual {max-attempts: 2, retryExceptions: *errors}
        slow: &slow {waitDuration: 1.5s, maxAttempts: 3}
        seawall.retry.instances.pay-API:
          maxAttempts: 5
          <<: [*usual, *slow]
        """,
    "indexed.properties": """
        # Wiederholungen für Zahlungen
        resilience4j.retry.instances.pay-API.maxRetryAttempts = 5\x20
        resilience4j.retry.instances.pay-API.wait-duration: 1500ms
        resilience4j.retry.instances.pay-API.retryExceptions[1]=OSError
        resilience4j.retry.instances.pay-API.retryExceptions[0]=KeyError
        """,
    "bracketed.properties": """
        resilience4j.retry.instances[pay-API].MAX_ATTEMPTS=5
        resilience4j.retry.instances.pay-API.waitDuration=1500000us
        resilience4j.retry.instances.pay-API.retryExceptions=[KeyError,\\
            OSError]
        """,
    "tables.toml": """
        [resilience4j.retry.instances.pay-API]
        max_attempts = 5
        wait_duration = 1500
        retry_exceptions = ["KeyError", "OSError"]
        """,
    "plain.json": """
        {"resilience4j.retry": {"instances": {"pay-API":
            {"maxAttempts": 5, "waitDuration": 1500.0,
             "retryExceptions": ["KeyError", "OSError"]}}}}
        """,
}


def retry_with(**settings):
    return Registry(config(retry=listed(a=settings))).retry("a").settings


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\n")],
)
def test_every_form_gives_the_same_settings(write, name, encoding, newline):
    path = Path(write(SAME[name], name))
    path.write_text(path.read_text("utf-8"), encoding, "replace", newline)

    settings = Registry(path).retry("pay-API").settings

    assert (settings.max_attempts, settings.wait_duration) == (5, 1.5)
    assert settings.retry_exceptions == (KeyError, OSError)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(250, 0.25), ("250", 0.25), (0, 0), ("2S", 2), ("3m", 180), ("1h", 3600), ("1d", 86400),
     ("5 s", 5), ("500ns", 5e-7), ("pt1m30s", 90), ("P1D", 86400), ("10_000", 10)],
)  # fmt: skip
def test_durations(written, seconds):
    assert retry_with(waitDuration=written).wait_duration == seconds


@pytest.mark.parametrize(
    ("key", "value", "valid"),
    [("maxAttempts", -1, "from 1"), ("maxAttempts", 2.5, "whole"), ("maxAttempts", True, "whole"),
     ("waitDuration", "-1s", "duration"), ("waitDuration", True, "duration"),
     ("waitDuration", float("nan"), "duration"), ("randomizedWaitFactor", "nan", "below 1"),
     ("failAfterMaxAttempts", "maybe", "true or false")],
)  # fmt: skip
def test_a_bad_value_is_named_with_its_key_and_range(key, value, valid):
    message = refusal(retry_with, **{key: value})

    assert key in message and repr(value) in message and valid in message


@pytest.mark.parametrize("written", ["TIME_BASED", "time_based", "time-based", "TimeBased"])
def test_enums_in_any_case(written):
    registry = Registry(config(circuitBreaker=listed(a={"slidingWindowType": written})))

    assert (
        registry.circuit_breaker("a").settings.sliding_window_type is SlidingWindowType.TIME_BASED
    )


def test_old_names_count_and_new_ones_beat_them(write):
    registry = Registry(
        write("""
        resilience4j:
          circuitbreaker.backends:
            a: {ringBufferSizeInClosedState: 7, ringBufferSizeInHalfOpenState: 2, waitInterval: 900}
            b: {minimumNumberOfCalls: 3, ringBufferSizeInClosedState: 7}
          ratelimiter.limiters.a: {limitRefreshPeriodInMillis: 2000, timeoutInMillis: 10}
          bulkhead.backends.a: {maxConcurrentCall: 4, maxWaitTime: 20}
        """)
    )
    a, b = (each.settings for each in registry.policies("circuit_breaker"))
    limiter, bulkhead = registry.rate_limiter("a").settings, registry.bulkhead("a").settings

    assert (a.sliding_window_size, a.minimum_number_of_calls) == (7, 7)
    assert (a.permitted_number_of_calls_in_half_open_state, a.wait_duration_in_open_state) == (
        2,
        0.9,
    )
    assert (b.sliding_window_size, b.minimum_number_of_calls) == (7, 3)
    assert (limiter.limit_refresh_period, limiter.timeout_duration) == (2, 0.01)
    assert (bulkhead.max_concurrent_calls, bulkhead.max_wait_duration) == (4, 0.02)


def test_keys_for_the_jvm_and_empty_values_are_accepted_in_silence(write, caplog):
    registry = Registry(
        write("""
        resilience4j:
          scheduled.executor.corePoolSize: 10
          micrometer.timer.enabled: true
          bulkhead:
          retry:
            metrics.legacy.enabled: true
            configs.default: {maxAttempts: 6, ignoreExceptions: KeyError}
            instances:
              a:
                maxAttempts:
                ignoreExceptions:
                registerHealthIndicator: true
                contextPropagators: [com.acme.Propagator]
        """)
    )

    settings = registry.retry("a").settings
    assert (settings.max_attempts, settings.ignore_exceptions) == (6, ())
    assert caplog.messages == []


def test_names_are_kept_as_written(write):
    registry = Registry(
        write("""
        resilience4j.retry.instances:
          api.example.com: {maxAttempts: 1}
          "[com.acme.Client]": {maxAttempts: 2}
          no: {maxAttempts: 3}
          404: {maxAttempts: 4}
          a_b: {maxAttempts: 5}
          a-b.maxAttempts: 6
          a-b.tags: {maxAttempts: x}
        """)
    )

    found = {each.name: each.settings.max_attempts for each in registry.policies()}

    assert found == {
        "api.example.com": 1,
        "com.acme.Client": 2,
        "no": 3,
        "404": 4,
        "a_b": 5,
        "a-b": 6,
    }


def test_tags_merge_from_the_section_down_to_the_instance():
    section = {
        "tags": {"team": "core", "zone": "eu"},
        "configs": {"default": {"tags": {"tier": 1}}},
        **listed(a={"tags": {"team": "cards"}}),
    }

    tags = Registry(config(retry=section)).retry("a").settings.tags

    assert dict(tags) == {"team": "cards", "zone": "eu", "tier": "1"}


def test_a_later_source_wins_key_by_key_and_replaces_a_list_whole(write):
    later = write(
        """
        resilience4j.retry.instances.pay-API.retry-exceptions[0]=ValueError
        resilience4j.retry.instances.pay-API.max-retry-attempts=9
        """,
        "later.properties",
    )

    settings = Registry(write(SAME["nested.yml"]), later).retry("pay-API").settings

    assert (settings.max_attempts, settings.wait_duration) == (9, 1.5)
    assert settings.retry_exceptions == (ValueError,)


@pytest.mark.parametrize(
    "variable",
    [
        "RESILIENCE4J_RETRY_INSTANCES_PAYAPI_MAXATTEMPTS",
        "RESILIENCE4J_RETRY_INSTANCES_PAY_API_MAX_ATTEMPTS",
        "SEAWALL_RETRY_BACKENDS_PAY_API_MAXATTEMPTS",
    ],
)
def test_the_environment_wins_over_all(write, monkeypatch, variable):
    monkeypatch.setenv(variable, "8")

    registry = Registry(write(SAME["nested.yml"]))

    assert [(it.name, it.settings.max_attempts) for it in registry.policies()] == [("pay-API", 8)]


def test_the_environment_alone_is_enough(monkeypatch):
    monkeypatch.setenv("RESILIENCE4J_THREAD_POOL_BULKHEAD_CONFIGS_DEFAULT_QUEUECAPACITY", "3")
    monkeypatch.setenv("RESILIENCE4J_RETRY_INSTANCES_BACKENDA_RETRYEXCEPTIONS_0_", "KeyError")
    monkeypatch.setenv("RESILIENCE4J_RETRY_INSTANCES_BACKENDA_RETRYEXCEPTIONS_1", "OSError")
    monkeypatch.setenv("RESILIENCE4J_RETRY_TAGS_TEAM", "cards")
    monkeypatch.setenv("RESILIENCE4J_RETRY_ATTEMPTS", "for a placeholder")
    monkeypatch.setenv("SEAWALL_STORE", "not a setting")

    registry = Registry()

    settings = registry.protect("backendA").policies[0].settings
    assert (settings.retry_exceptions, settings.tags) == ((KeyError, OSError), (("team", "cards"),))
    assert registry.thread_pool_bulkhead("any").settings.queue_capacity == 3


def test_a_misspelt_variable_is_named(monkeypatch):
    monkeypatch.setenv("RESILIENCE4J_RETRY_INSTANCES_A_MAX_ATEMPTS", "3")

    message = refusal(retry_with)

    assert "RESILIENCE4J_RETRY_INSTANCES_A_MAX_ATEMPTS" in message and "maxAttempts?" in message


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("${WAIT}", 4), ("${wait}", 4), ("${UNSET:2s}", 2), ("${UNSET:${WAIT:1s}}", 4),
     ("${app.usual-wait}", 3), ("${app.n}${app.n}s", 33), ("${UNSET:}", 0.5),
     ("${app.chained}", 4)],
)  # fmt: skip
def test_placeholders(monkeypatch, written, seconds):
    monkeypatch.setenv("WAIT", "4s")
    app = {"app": {"usualWait": "3s", "n": 3, "chained": "${WAIT}", "unread": "${UNSET}"}}

    registry = Registry(app | config(retry=listed(a={"waitDuration": written})))

    assert registry.retry("a").settings.wait_duration == seconds


def test_a_file_may_hold_only_what_placeholders_need(write):
    values = write("attempts=4", "values.properties")

    registry = Registry(values, config(retry=listed(a={"maxAttempts": "${attempts}"})))

    assert registry.retry("a").settings.max_attempts == 4


PROFILED = """
    spring.profiles.group.live: prod,eu
    resilience4j.retry.instances.a.maxAttempts: 1
    ---
    spring.config.activate.on-profile: default
    resilience4j.retry.instances.a.maxAttempts: 2
    ---
    spring.profiles: [dev, test]
    resilience4j.retry.instances.a.maxAttempts: 3
    ---
    spring: {config: {activate: {on-profile: "prod & !(eu | asia)"}}}
    resilience4j.retry.instances.a.maxAttempts: 4
    ---
    spring.config.activate.on-cloud-platform: kubernetes
    resilience4j.retry.instances.a.maxAttempts: 99
    ---
    """


@pytest.mark.parametrize(
    ("profiles", "attempts"),
    [(None, 2), ("other", 1), ("test", 3), (["prod"], 4), ("prod,asia", 1), ("live", 5),
     ("eu, uk", 6), ("uk, eu", 5)],
)  # fmt: skip
def test_profiles_select_documents_and_files(write, profiles, attempts):
    write("resilience4j.retry.instances.a.maxAttempts: 5", "application-eu.yml")
    write("resilience4j.retry.instances.a.maxAttempts=6", "application-uk.properties")

    registry = Registry(write(PROFILED), profiles=profiles)

    assert registry.retry("a").settings.max_attempts == attempts


def test_the_profile_comes_from_the_argument_then_the_environment_then_the_file(write, monkeypatch):
    path = write(
        """
        spring.profiles.active=${STAGE:dev}
        resilience4j.retry.instances.a.maxAttempts=1
        #---
        spring.config.activate.on-profile=dev
        resilience4j.retry.instances.a.maxAttempts=2
        """,
        "application.properties",
    )
    assert Registry(path).retry("a").settings.max_attempts == 2

    monkeypatch.setenv("SPRING_PROFILES_ACTIVE", "prod")

    assert Registry(path).retry("a").settings.max_attempts == 1
    assert Registry(path, profiles="qa").profiles == ("qa",)


def test_an_unknown_active_profile_matters_only_where_profiles_do(write):
    path = write("{spring.profiles.active: '${STAGE}', resilience4j.retry.instances.a: {}}")
    assert Registry(path).retry("a")

    write("resilience4j.retry.instances.a.maxAttempts: 5", "application-prod.yml")

    assert "${STAGE} has no value" in refusal(Registry, path)


WORDS = "resilience4j retry instances configs default a tags baseConfig maxAttempts waitDuration"
KEYS = st.lists(
    st.sampled_from([*WORDS.split(), "retryExceptions", "resultPredicate", "[0]", "[", ""]),
    min_size=1,
    max_size=3,
).map(".".join)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text("${}:a1,[. ", max_size=8)
TREES = st.recursive(
    LEAVES, lambda it: st.lists(it, max_size=2) | st.dictionaries(KEYS, it, max_size=3)
)
STARTS = st.sampled_from(
    ["resilience4j", "resilience4j.retry", "resilience4j.retry.instances",
     "resilience4j.retry.instances.a", "spring.profiles", "spring.profiles.active"]
)  # fmt: skip


@given(st.dictionaries(STARTS, TREES, min_size=1))
def test_any_tree_loads_or_raises_a_config_error_and_json_agrees_with_a_mapping(tree):
    def outcome(source):
        try:
            return Registry(source).retry("a").name
        except ConfigError:
            return None

    for name in ("tree.json", "tree.yml"):
        Path(name).write_text(json.dumps(tree))
        outcome(name)

    assert outcome("tree.json") == outcome(tree)


@given(
    st.sampled_from(list(SAME)), st.integers(0, 300), st.text("\t\n\0 :-&*!<[{\\u'\"%", max_size=3)
)
def test_a_damaged_file_loads_or_raises_a_config_error_that_names_it(name, position, noise):
    text = SAME[name].replace("\n        ", "\n")
    Path(name).write_text(text[:position] + noise + text[position + 1 :], "utf-8")

    try:
        Registry(name)
    except ConfigError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    "variable",
    [
        "resilience4j.retry.instances.pay-API.maxAttempts",
        "resilience4j.retry.instances.pay-API.max_attempts",
        "RESILIENCE4J_RETRY_INSTANCES_PAY-API_MAX-ATTEMPTS",
    ],
)
def test_a_variable_may_have_dots_and_dashes_as_in_a_compose_file(monkeypatch, variable):
    monkeypatch.setenv(variable, "7")
    registry = Registry(config(retry=listed(**{"pay-API": {"maxAttempts": 2}})))

    assert [each.settings.max_attempts for each in registry.policies()] == [7]


def test_a_variable_that_nothing_reads_is_pointed_out(monkeypatch, caplog):
    unread = ["RESILIENCE4J_RETRY_INSTANCE_PAY_MAXATTEMPTS", "SEAWALL_RETRY_PAY_MAXATTEMPTS"]
    for variable in (*unread, "RESILIENCE4J_TRIES", "SEAWALL_TOKEN"):
        monkeypatch.setenv(variable, "7")

    Registry(config(retry=listed(pay={"maxAttempts": "${resilience4j.tries}"})))

    assert [each.partition(":")[0].split()[-1] for each in caplog.messages] == unread


def test_switching_a_kind_off_is_said_to_have_no_effect(caplog):
    Registry(config(retry={"enabled": True, **listed(pay={})}))
    assert not caplog.messages

    Registry(config(retry={"enabled": False, **listed(pay={})}))
    assert "resilience4j.retry.enabled: this has no effect" in caplog.text


def test_of_another_key_that_is_written_twice_the_last_counts(write):
    path = write(
        """
        spring.profiles.active=dev
        tries=2
        spring.profiles.active=prod
        tries=5
        resilience4j.retry.instances.pay.maxAttempts=${tries}
        """,
        "application.properties",
    )
    registry = Registry(path)

    assert registry.profiles == ("prod",)
    assert registry.retry("pay").settings.max_attempts == 5


def test_a_condition_in_a_second_spring_block_still_holds_its_document_back(write):
    path = write("""
        resilience4j.retry.instances.pay.maxAttempts: 5
        ---
        spring:
          application.name: shop
        resilience4j.retry.instances.pay.maxAttempts: 1
        spring:
          config.activate.on-profile: test
        """)

    assert Registry(path).retry("pay").settings.max_attempts == 5


def test_what_spring_reads_in_yaml_is_no_obstacle(write):
    path = write("""
        logo: !!binary R0lGODlh
        roles: !!set {admin, clerk}
        resilience4j.retry.instances:
          null: {maxAttempts: 5.0}
        """)

    assert Registry(path).retry("null").settings.max_attempts == 5


LINES = {
    "nested.json": r"""
        {"note": "a \"key\": {in} text\\", "list": [{"a": 1}, {}],
         "resilience4j": {"retry": {"instances": {
           "fine": {"maxAttempts": 2},
           "pay": {
             "waitDuration": 5,
             "maxAttempts": 0}}}}}
        """,
    "tables.toml": """
        note = \'\'\'
        [resilience4j.retry.instances.pay]
        maxAttempts = 1\'\'\'
        [resilience4j.retry.instances."pay"]  # it's "here"
        waitDuration = 5
        maxAttempts = 0
        """,
    "dotted.toml": """
        [resilience4j.retry]
        instances.fine.retryExceptions = [
          "OSError",
        ]
        instances.pay.waitDuration = 5
        instances . 'pay' . maxAttempts = 0
        """,
    "inline.toml": """
        [[servers]]
        name = "a"

        [resilience4j.retry.instances]
        fine = { maxAttempts = 2 }
        pay = { maxAttempts = 0 }
        """,
}


@pytest.mark.parametrize("name", LINES)
def test_an_error_has_its_line_in_json_and_toml(write, name):
    registry = Registry(write(LINES[name], name))

    assert f"{name}:6: resilience4j.retry.instances.pay.max" in refusal(registry.retry, "pay")


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '{"seawall": {},\n"seawall": {}}'), ("a.toml", "seawall = 1\nseawall = 2")],
)
def test_a_duplicate_has_its_line_in_json_and_toml(write, name, text):
    assert refusal(Registry, write(text, name)).startswith(f"{name}:2: ")
