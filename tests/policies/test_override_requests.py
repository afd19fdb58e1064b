"""What an override request accepts, changes and leaves in the audit trail."""

import pytest

import seawall
from seawall.core.audit import Actor, AuditQuery, NewEntry
from seawall.policies.overrides import fleet_status, release_override, set_override, storage, trail


@pytest.fixture
def store(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield store


def actions(store):
    entries = store.shared.read_audit(AuditQuery(), storage.TIMEOUT)
    return [(each.action, dict(each.details)) for each in reversed(entries)]


def test_only_a_request_that_changes_something_is_recorded(store):
    assert release_override(store, "a") is None
    first = set_override(store, "a")
    assert set_override(store, "a", by="a second click") == first
    for _ in range(2):
        timed = set_override(store, "a", duration="5m")
    set_override(store, "a")
    last = set_override(store, "a", "DISABLED")
    assert (release_override(store, "a"), release_override(store, "a")) == (last, None)
    closing = set_override(store, "a", "CLOSED", duration="5m")

    assert (timed.until - timed.since, closing.until) == (pytest.approx(300), closing.since)
    assert actions(store) == [
        *[("force-open", {}), *[("force-open", {"for": "5m"})] * 2, ("force-open", {})],
        *[("disable", {}), ("release", {}), ("close", {})],
    ]


def test_a_request_from_an_old_view_says_what_has_happened_since(store):
    free = fleet_status(store).revision_of("a")
    set_override(store, "a", by="first", if_revision=free)
    held = fleet_status(store).revision_of("a")

    with pytest.raises(seawall.StateChanged, match=r"is now held FORCED_OPEN.*first"):
        set_override(store, "a", "DISABLED", if_revision=free)
    release_override(store, "a", by="second", if_revision=held)
    with pytest.raises(seawall.StateChanged, match=r"Already released.*second"):
        release_override(store, "a", if_revision=held)
    with pytest.raises(seawall.StateChanged, match=r"Already changed.*no override now"):
        set_override(store, "a", if_revision=free)


def test_the_number_of_names_and_the_length_of_texts_are_bounded(store):
    release_override(store, "0")
    seen = store.shared.read("overrides", None, storage.TIMEOUT)
    released = dict.fromkeys(map(str, range(1, 998)), seen.records["0"])
    store.shared.compare_and_swap("overrides", seen, released, storage.TIMEOUT)
    set_override(store, "a", reason="x" * 500), set_override(store, "b")

    with pytest.raises(seawall.ConfigError, match="at most 1,000 names"):
        set_override(store, "c")
    with pytest.raises(seawall.ConfigError, match="up to 500"):
        set_override(store, "a", reason="x" * 501)
    with pytest.raises(seawall.ConfigError, match="by must be text"):
        set_override(store, "a", by=None)
    assert release_override(store, "c") is None
    assert release_override(store, "a").name == "a"
    status = fleet_status(store)
    assert (status.names, sorted(status.serials)[998:]) == (["b"], ["a", "b"])


def test_the_local_trail_has_200_entries_of_a_source():
    overrides = seawall.Registry().overrides
    for _ in range(201):
        overrides.audit_reload(Actor.checked("", ""), ["key"])

    assert len(overrides.read_audit(AuditQuery(limit=500))) == 200


def test_the_local_trail_keeps_the_newest_entries_of_each_source(monkeypatch):
    monkeypatch.setattr(trail, "MAX_PER_SOURCE", 2)
    local = trail.LocalTrail()
    for source, name in [("cli", "a"), *(("code", name) for name in "bcbd")]:
        actor = Actor.checked("", "")._replace(source=source)
        local.add(NewEntry(actor, "close", "breaker", name, "", {}), now=5)

    assert [each.name for each in local.read(AuditQuery())] == ["d", "b", "a"]
    assert [each.name for each in local.read(AuditQuery("breaker", "b"))] == ["b"]
    assert [each.name for each in local.read(AuditQuery(limit=1))] == ["d"]
    assert local.serials() == {"a": 5_000_000, "b": 5_000_003, "d": 5_000_004}
