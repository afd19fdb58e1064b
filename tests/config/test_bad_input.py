import sys
import traceback
from pathlib import Path

import pytest

from seawall import ConfigError, Registry
from tests.support.configs import config, listed, refusal

A = "resilience4j.retry.instances.a"
LAUGHS = "l0: &l0 [x, x]\n" + "".join(
    f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
DOUBLING = "".join(f"p{n}=${{p{n + 1}}}${{p{n + 1}}}\n" for n in range(25)) + "p25=xx\n"

BAD = {
    "empty.yml": ("", "no resilience settings"),
    "spring.yml": ("server.port: 80", "no resilience settings"),
    "list.yml": ("- resilience4j", "not a mapping"),
    "twice.yml": (f"{A}:\n  maxAttempts: 1\n  maxAttempts: 2", "twice.yml:3.*duplicate.*line 2"),
    "roots.yml": ("resilience4j: {}\nresilience4j: {}", "duplicate"),
    "spelt.yml": (f"{A}: {{maxAttempts: 1}}\n{A}.max-attempts: 2", "spelt.yml:2.*duplicate"),
    "twice.properties": (f"{A}.maxAttempts=1\n#\n{A}.maxAttempts=2", "properties:3.*duplicate"),
    "twice.json": (f'{{"{A}": {{"maxAttempts": 1, "maxAttempts": 2}}}}', "duplicate"),
    "twice.toml": (f"{A}.maxAttempts=1\n{A}.maxAttempts=2\n", "duplicate.*line 2"),
    "bases.yml": (
        "resilience4j.retry:\n  configs: {x: {baseConfig: y}, y: {baseConfig: x}}\n"
        "  instances.a.baseConfig: x",
        "cycle: x -> y -> x",
    ),
    "cycle.properties": (f"x=${{y}}\ny=${{x}}\n{A}.maxAttempts=${{x}}", "cycle: x -> y -> x"),
    "unset.yml": (f"{A}.maxAttempts: ${{NOT_SET}}", r"\$\{NOT_SET\} has no value"),
    "open.yml": (f"{A}.maxAttempts: ${{A:1", "not closed"),
    "doubling.properties": (f"{DOUBLING}{A}.maxAttempts=${{p0}}", "expand past"),
    "braces.yml": (f"{A}.maxAttempts: {'${a:' * 500}{'}' * 500}", "nested more than"),
    "large.yml": ("#" * 5_000_001, "5 MB"),
    "flow.yml": ("a: " + "[" * 100_000, "nested more than"),
    "block.yml": ("".join(f"{' ' * n}a:\n" for n in range(1000)), "nested more than"),
    "deep.json": ("[" * 100_000, "nested more than"),
    "deep.toml": ("a = " + "[" * 100_000, "nested more than"),
    "dots.toml": ("a" + ".a" * 1_000_000 + " = 1", "nested more than"),
    "dots.properties": ("a" + ".a" * 100_000 + "=1", "characters long"),
    "laughs.yml": (LAUGHS, "aliases expand"),
    "echoes.yml": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "aliases expand"),
    "itself.yml": ("a: &a [*a]", "refers to itself"),
    "maven.yml": ("a: 1\nversion: @project.version@", "maven.yml:2.*quotes"),
    "tabs.yml": ("resilience4j:\n\tretry: {}", "tabs.yml:2.*spaces"),
    "escape.properties": ("\npath=C:\\users", "properties:2.*hex"),
    "comment.properties": (f"{A}.maxAttempts=3 # three", "comment on a line of its own"),
    "quoted.properties": (f'{A}.maxAttempts="3"', "Remove the quotes"),
    "pasted.yml": (f"{A}: {{}}\nspring.config.activate:\n  on-profile:\xa0a", ":3.*non-breaking"),
    "indented.yml": (f"{A}:\n\xa0\xa0maxAttempts: 1", ":2.*non-breaking"),
    "fence.yml": (f"```yaml\n{A}: {{}}\n```", "Markdown fence"),
    "comment.json": ("// Limits\n{}", "no comments"),
    "trailing.json": ('{"a": 1,\n}', "comma"),
    "comma.json": ('{\n"a": 1,\n"b"}', "comma.json:3"),
    "kind.yml": ("resilience4j.circuitbraker.instances.a: {}", "Did you mean circuitbreaker"),
    "group.yml": ("resilience4j.retry.instance.a.maxAttempts: 1", r"retry\.instances\?"),
    "level.yml": ("resilience4j.retry.maxAttempts: 1", r"configs\.default\.maxAttempts"),
    "indent.yml": ("resilience4j.retry.instances:\n  a:\n  maxAttempts: 1", "indentation"),
    "dash.yml": ("resilience4j.retry.instances:\n  - a: {maxAttempts: 1}", "no dash"),
    "pool.yml": (f"{A}.queueCapacity: 1", "belongs under thread-pool-bulkhead"),
    "cap.yml": (f"{A}.maxWaitDuration: 1s", "exponentialMaxWaitDuration"),
    "profile.yml": (f"spring.profiles: a & (b\n{A}: {{}}", "profile expression"),
    "settings.ini": ("", "not a known kind of file"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_a_message_that_names_the_cause(name):
    text, cause = BAD[name]
    Path(name).write_text(text)

    with pytest.raises(ConfigError, match=cause) as caught:
        Registry(name).retry("a")

    assert name in str(caught.value)
    assert len(str(caught.value)) < 1000


def test_a_missing_file_a_folder_and_the_wrong_kind_of_source(tmp_path):
    (tmp_path / "folder.yml").mkdir()

    assert str(tmp_path / "missing.yml") in refusal(Registry, "missing.yml")
    assert "cannot be read" in refusal(Registry, "folder.yml")
    assert "not a list" in refusal(Registry, ["application.yml"])
    assert "no resilience settings" in refusal(Registry, {"retry": listed(a={})})


def test_a_mapping_that_holds_itself():
    mapping = {}
    mapping["resilience4j"] = mapping

    assert "nested more than" in refusal(Registry, mapping)


def test_a_limiter_needs_a_period():
    registry = Registry(config(ratelimiter=listed(a={"limitForPeriod": 1})))

    assert "limitRefreshPeriod" in refusal(registry.rate_limiter, "a")


def test_a_name_in_another_encoding_is_refused_not_mangled():
    Path("a.properties").write_bytes(f"{A}é.maxAttempts=1".encode("latin-1"))

    assert "UTF-8" in refusal(Registry, "a.properties")


def test_settings_under_the_wrong_root_are_pointed_out(write, caplog):
    Registry(write(f"{A}: {{}}\nspring.resilience4j.bulkhead.instances.a.maxConcurrentCalls: 1"))

    assert "write resilience4j.bulkhead.instances.a.maxConcurrentCalls" in caplog.text


def test_yaml_constructs_no_object(write, tmp_path):
    path = write(f"{A}.maxAttempts: !!python/object/apply:os.mkdir [made]")

    assert "tags are not supported" in refusal(Registry, path)
    assert not (tmp_path / "made").exists()


def test_a_file_reaches_no_function_and_runs_no_program(tmp_path, monkeypatch):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__main__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    given = {"resultPredicate": "os.mkdir", "retryExceptions": "os.mkdir, tool.__main__.Error"}

    message = refusal(Registry(config(retry=listed(a=given))).retry, "a")

    assert message.count("is not a known") == 3
    assert "tool" not in sys.modules


@pytest.mark.parametrize(
    "text",
    [
        f"password: hunter2: x\n{A}: {{}}",
        f'password: "hunter2\n{A}: {{}}',
        f"password: *hunter2\n{A}: {{}}",
        f"password: !hunter2\n{A}: {{}}",
        f"password: !hunter2!x\n{A}: {{}}",
        f"{A}.password: hunter2",
        *(
            f"{A}.{key}: ${{SECRET}}"
            for key in ("maxAttempts", "retryExceptions", "resultPredicate", "baseConfig")
        ),
    ],
)
def test_no_message_shows_a_secret(write, monkeypatch, caplog, text):
    monkeypatch.setenv("SECRET", "hunter2")
    path = write(text)

    with pytest.raises(ConfigError) as caught:
        Registry(path).retry("a")

    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_key_cannot_forge_a_log_line_or_drive_a_terminal(caplog):
    Registry(config(retry=listed(**{"a\nERROR \x1b[2J": {"nonsense": 1}})))

    assert caplog.messages and all(each.isprintable() for each in caplog.messages)
