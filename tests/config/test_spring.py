"""Imports, sibling files, profiles and placeholders, with the results that Spring Boot gives."""

import json
from datetime import timedelta
from pathlib import Path

import pytest

import seawall
from seawall import Registry
from seawall.config.report import report
from seawall.testing import ManualClock
from tests.support.configs import refusal

KEY = "resilience4j.retry.instances.a.maxAttempts"
MAIN = "conf/application.yml"


def says(attempts):
    return f"{KEY}: {attempts}\n"


def imports(*locations):
    return f"spring.config.import: {json.dumps(locations)}\n"


def attempts(*sources, **keywords):
    return Registry(*sources, **keywords).retry("a").settings.max_attempts


def warnings(*sources):
    return [each["message"] for each in report(sources)["problems"]]


@pytest.fixture
def folder(write):
    def folder(files):
        for name, text in files.items():
            write(text, f"conf/{name}")
        return MAIN

    return folder


@pytest.mark.parametrize(
    ("location", "name"),
    [
        ("b.yml", "b.yml"),
        ("classpath:/b.yml", "b.yml"),
        ("optional:file:./more/b.properties", "more/b.properties"),
        ("file:conf/b.yml", "b.yml"),
        ("file://{root}/conf/b.yml", "b.yml"),
        ("../conf/b.yml", "b.yml"),
        ("b[.yaml]", "b"),
        ("more/", "more/application.properties"),
        ("more/*/", "more/z/application.yml"),
        ("more/*/b.yml", "more/z/b.yml"),
        ("optional:none.yml, ${NAME:b}.yml", "b.yml"),
        ("optional:${UNSET}.yml;b.yml", "b.yml"),
        ("b.yml", "b-default.yml"),
        ("optional:c.yml", "c-default.yml"),
    ],
)
def test_an_import_wins_over_the_file_that_names_it(folder, tmp_path, location, name):
    main = imports(location.replace("{root}", str(tmp_path))) + says(2)
    folder({"application.yml": main, "b.yml": says(3), name: says(7)})

    assert (attempts(MAIN), warnings(MAIN)) == (7, [])


def test_the_order_of_imports_documents_and_profiles_files(folder):
    weakest_first = [
        ("application.yml", imports("a.yml", "sub/b.yml")),
        ("a.yml", imports("application.yml", "a.yml")),
        ("sub/b.yml", imports("c.yml", "classpath:d.yml")),
        ("sub/c.yml", ""),
        ("d.yml", ""),
        ("application.properties", "spring.profiles.active=eu,prod\n"),
        ("application-eu.properties", ""),
        ("application-prod.yml", imports("e.yml")),
        ("e.yml", ""),
        ("a-eu.yml", ""),
    ]

    for count in range(1, len(weakest_first) + 1):
        files = {
            name: text + says(number) * (number <= count)
            for number, (name, text) in enumerate(weakest_first, 1)
        }
        assert attempts(folder(files)) == count


def test_a_later_document_wins_over_an_import_and_an_unselected_one_imports_nothing(folder):
    unselected = "spring.config.activate.on-profile: prod\n" + imports("none.yml")
    main = f"{imports('b.yml')}---\n{says(4)}---\n{unselected}"
    folder({"application.yml": main, "b.yml": says(7)})

    assert attempts(MAIN) == 4
    assert "'none.yml' was not found" in refusal(Registry, MAIN, profiles="prod")


def test_an_import_may_choose_the_profile(folder):
    files = {"application.yml": imports("b.yml"), "b.yml": "spring.profiles.active: prod"}

    assert attempts(folder(files | {"application-prod.yml": says(7)})) == 7


def test_a_missing_import(folder, monkeypatch):
    folder({"b.yml": says(7), "application.yml": imports("classpath:kafka.yml", "classpath:b.yml")})
    assert (attempts(MAIN), warnings(MAIN)) == (7, ["'kafka.yml' was not found"])

    for locations in (["classpath:none.yml"], ["b.yml", "none.yml"], ["none/"], ["env:UNSET"]):
        folder({"application.yml": says(2) + imports(*locations)})
        assert "application.yml:2" in refusal(Registry, MAIN)

    monkeypatch.setenv("SPRING_CONFIG_ONNOTFOUND", "ignore")
    assert attempts(MAIN) == 2


def test_imports_that_are_not_followed_say_so_without_their_secrets(folder):
    locations = "optional:configserver:http://me:hunter2@${HOST}", "vault://secret"
    found = report([folder({"application.yml": says(2) + imports(*locations)})])

    assert found["ok"] and len(found["problems"]) == 2 and "hunter2" not in str(found)


def test_a_config_tree_and_a_variable_can_be_imported(folder, monkeypatch):
    values = {"tree/..v1/app/attempts": "7", "tree/..v1/seawall.retry.instances.b.maxAttempts": "5"}
    folder({"application.yml": imports("configtree:tree/") + says("${app.attempts}"), **values})
    for name in ("app", "seawall.retry.instances.b.maxAttempts"):
        Path("conf/tree", name).symlink_to(f"..v1/{name}")
    assert (attempts(MAIN), Registry(MAIN).retry("b").settings.max_attempts) == (7, 5)

    monkeypatch.setenv("SPRING_CONFIG_IMPORT", "env:LIMITS[.yaml]")
    monkeypatch.setenv("LIMITS", "app: {attempts: 8}")
    assert attempts(MAIN) == 8


def test_sibling_files_are_one_set_however_they_are_passed(folder):
    other = "conf/application.properties"
    folder({"application.yml": says(2), "application.properties": says(3)})
    assert [attempts(MAIN), attempts(other), attempts(other, MAIN)] == [3, 3, 2]

    folder(
        {"application.properties": "spring.profiles.active=prod", "application-prod.yml": says(7)}
    )
    for sources in ([MAIN], [other], [MAIN, other], [other, MAIN]):
        assert (attempts(*sources), warnings(*sources)) == (7, [])


def test_only_the_whole_set_needs_settings(write):
    idle, full = write("server.port: 80", "server.yml"), write(says(2))

    assert (attempts(idle, full), warnings(idle, full)) == (2, ["it has no resilience settings"])
    assert "no resilience settings" in refusal(Registry, idle, {"a": 1})


@pytest.mark.parametrize(
    ("text", "variables", "profiles"),
    [
        ("spring.profiles.active: ${SPRING_PROFILES_ACTIVE:local}", {}, "local"),
        ("spring.profiles.active: a", {"spring.profiles.active": "b"}, "b"),
        ("spring.profiles.active: a", {"spring_profiles_active": "b"}, "b"),
        ("", {"SPRING_PROFILES_ACTIVE_1": "b", "SPRING_PROFILES_ACTIVE_0": "a"}, "a b"),
        ("spring.profiles.active: a", {"SPRING_PROFILES_INCLUDE": "b,c"}, "b c a"),
        ("spring.profiles.include: a\n---\nspring.profiles.include: [b]", {}, "b a"),
        ("spring.profiles.include: a", {"SPRING_PROFILES_INCLUDE": "b"}, "b a"),
        ("spring.profiles.default: a", {"SPRING_PROFILES_DEFAULT": "b"}, "b"),
        ("spring.profiles.active: a", {"SPRING_PROFILES_DEFAULT": "b"}, "a"),
        ("spring.profiles.active: pre-prod", {"SPRING_PROFILES_GROUP_PRE_PROD": "b"}, "pre-prod b"),
        ("spring.profiles.active: '@env@'", {"SPRING_PROFILES_ACTIVE": "a"}, "a"),
        (
            "spring: {config.activate.on-cloud-platform: kubernetes, profiles.active: a}",
            {"KUBERNETES_SERVICE_HOST": "api"},
            "a",
        ),
        (
            "",
            {
                "SPRING_PROFILES_ACTIVE": "a",
                "SPRING_APPLICATION_JSON": '{"spring": {"profiles.active": "b"}}',
            },
            "b",
        ),
    ],
)
def test_where_profiles_come_from(write, monkeypatch, text, variables, profiles):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert Registry(write(f"{says(2)}---\n{text}")).profiles == tuple(profiles.split())


def test_a_profiles_own_file_cannot_choose_profiles(folder):
    folder({"application.yml": says(2), "application-default.yml": "spring.profiles.include: a"})

    assert "no effect" in warnings(MAIN)[0]


def test_application_json_wins_over_other_variables_but_its_null_hides_nothing(write, monkeypatch):
    path = write(says("${app.attempts}"))
    monkeypatch.setenv("APP_ATTEMPTS", "4")
    for tree, expected in (({"app": {"attempts": 5}}, 5), ({KEY: None}, 4), ({KEY: 6}, 6)):
        monkeypatch.setenv("SPRING_APPLICATION_JSON", json.dumps(tree))
        assert attempts(path) == expected

    monkeypatch.setenv("RESILIENCE4J_RETRY_INSTANCES_A_MAXATTEMPTS", "9")
    assert attempts(path) == attempts() == 6

    monkeypatch.setenv("SPRING_APPLICATION_JSON", '{"password": hunter2}')
    message = refusal(Registry, path)
    assert "SPRING_APPLICATION_JSON" in message and "hunter2" not in message


@pytest.mark.parametrize(
    ("other", "written", "expected"),
    [
        ("retry.attempts: 9", "${RETRY_ATTEMPTS:4}", 4),
        ("retry-attempts: 9", "${RETRY_ATTEMPTS:4}", 4),
        ("retry.attempts: 9", "${retry-attempts:4}", 4),
        ("retry.max-attempts: 9", "${retry.maxAttempts:4}", 4),
        ("retry.maxAttempts: 9", "${retry.max-attempts:4}", 9),
        ("RETRY_ATTEMPTS: 9", "${RETRY_ATTEMPTS:4}", 9),
        ("sizes: [8, 9]", "${sizes[1]}", 9),
        ("retry.attempts: ${RETRY_ATTEMPTS:4}", "${retry.attempts}", 4),
        ("", "${RESILIENCE4J_RETRY_INSTANCES_A_MAX_ATTEMPTS:4}", 4),
        ("", "${random.int(6,7)}", 6),
    ],
)
def test_which_key_a_placeholder_finds(write, other, written, expected):
    assert attempts(write(says(written) + other)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"kind: ConfigMap\ndata:\n  application.yml: |\n    {says(4)}", "Kubernetes ConfigMap"),
        (f"kind: List\nitems:\n- kind: ConfigMap\n  data:\n    {says(4)}", "Kubernetes ConfigMap"),
        ("kind: Secret\ndata: {application.yml: cmVz}", "Kubernetes Secret"),
        (says(4) + "spring.profiles.active: '@spring.profiles.active@'", "Maven"),
        (says(4) + "spring.profiles.include: 'a, @env@'", "Maven"),
        (says(4) + "spring.config.activate.on-profile: '@env@'", "Maven"),
        (says(4) + "version: @project.version@", "Maven"),
        (says("'@attempts@'"), "Maven"),
    ],
)
def test_a_file_that_a_tool_has_yet_to_process_is_named_as_such(write, text, cause):
    assert cause in refusal(attempts, {"seawall.retry.instances.b": {}}, write(text))


@pytest.mark.parametrize("number", [2, 0.5, "2", 1e-12, "${UNSET:2}"])
def test_a_python_mapping_needs_a_unit_under_the_seawall_root(number):
    registry = Registry({"seawall.timelimiter.instances.a": {"timeout_duration": number}})

    assert "needs a unit" in refusal(registry.time_limiter, "a")


def test_where_a_duration_needs_no_unit(write):
    def wait(source):
        return Registry(source).retry("a").settings.wait_duration

    key = "retry.instances.a.waitDuration"

    assert [wait({f"seawall.{key}": each}) for each in (0, "0", timedelta(seconds=2))] == [0, 0, 2]
    assert wait({f"resilience4j.{key}": 250}) == wait(write(f"seawall.{key}: 250")) == 0.25


@pytest.mark.parametrize("key", ["retryExceptions", "retryExceptionPredicate"])
def test_is_transient_needs_no_names(write, key):
    clock = ManualClock()
    path = write(f"seawall.retry.instances.a.{key}: seawall.is_transient")
    registry = Registry(path, clock=clock)

    def fail(error):
        raise error

    for error in (KeyError, ConnectionResetError):
        with pytest.raises(error):
            registry.retry("a").call(fail, error)

    assert (len(clock.sleeps), registry.reload()) == (2, [])


def test_is_transient_records_timeouts_and_is_no_test_of_results():
    breaker = {"seawall.circuitbreaker.instances.a.recordExceptions": "seawall.is_transient"}
    results = {"seawall.retry.instances.a.resultPredicate": "seawall.is_transient"}

    assert warnings(breaker | {"seawall.timelimiter.instances.a": {}}) == []
    assert "not a known name" in refusal(Registry(results).retry, "a")


def test_a_file_can_say_that_a_call_is_idempotent_and_a_reload_can_take_it_back(write):
    registry = Registry(write("resilience4j.retry.instances.a.idempotent: true"))
    assert registry.retry("a").settings.idempotent

    write("resilience4j.retry.instances.a.maxAttempts: 3")
    registry.reload()

    assert not registry.retry("a").settings.idempotent


def test_in_a_source_a_multiplier_alone_leaves_backoff_off():
    settings = {"exponentialBackoffMultiplier": 2}
    source = {
        "resilience4j": {"retry.instances.a": settings, "circuitbreaker.instances.a": settings}
    }
    registry = Registry(source)

    for _ in range(2):
        assert not any(each.settings.enable_exponential_backoff for each in registry.policies())
        settings["exponentialBackoffMultiplier"] = 3
        registry.reload()

    assert ["enableExponentialBackoff is not set" in each for each in warnings(source)] == [
        True
    ] * 2


def test_check_shows_named_configs_and_fails_on_one_that_cannot_be_built():
    configs = {
        "signup": {"baseConfig": "hourly", "limitForPeriod": 3},
        "hourly": {"limitRefreshPeriod": "1h"},
    }
    source = {"resilience4j.ratelimiter.configs": configs}
    found = report([source])
    assert found["ok"] and found["configs"][0]["settings"]["limit_refresh_period"]["value"] == "1h"

    configs["login"] = {"limitForPeriod": 3}

    (problem,) = report([source])["problems"]
    assert (problem["severity"], problem["key"][-5:]) == ("error", "login")
    with pytest.raises(seawall.ConfigError, match="is required"):
        Registry(source).rate_limiter("login")
