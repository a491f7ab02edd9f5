"""Who changed what, and undoing it."""

import getpass
import threading
from datetime import UTC, datetime, timedelta

import pytest

import weightsvc
from tests.servers import serve_in_thread
from weightsvc import ConflictError, FormatError, LimitError, NotFoundError
from weightsvc._registry.backend import Retention
from weightsvc._registry.client import transport
from weightsvc._sources import backend_for
from weightsvc._store.upkeep import retention


def saved(registry, *targets):
    for number, target in enumerate(targets):
        registry.save({"w": number}, target)


def tags_of(registry, model="net"):
    return {version.number: version.tags for version in registry.versions(model)}


def test_history_has_every_change_newest_first(registry, monkeypatch):
    monkeypatch.setattr(transport, "_PAGE_ITEMS", 2)
    saved(registry, "net:prod", "net:prod", "other")
    registry.tag("net:2", "prod")
    registry.delete("net:2", force=True)
    registry.undelete("net")
    registry.untag("net", "prod")
    history = registry.history("net")
    assert [(event.action, event.version, event.tag, event.previous) for event in reversed(history)] == [
        ("save", 1, None, None),
        ("tag", 1, "prod", None),
        ("save", 2, None, None),
        ("tag", 2, "prod", 1),
        ("untag", None, "prod", 2),
        ("delete", 2, None, None),
        ("undelete", 2, None, None),
        ("tag", 2, "prod", None),
        ("untag", None, "prod", 2),
    ]
    assert {event.actor for event in history} == {registry.versions("net")[0].author} == {getpass.getuser()}
    assert datetime.now(UTC) - timedelta(minutes=9) < history[-1].time < history[0].time < datetime.now(UTC)
    with pytest.raises(NotFoundError, match="Did you mean 'net'"):
        registry.history("nett")


def test_rollback_goes_further_back_each_time(registry):
    saved(registry, *["net:prod"] * 3)
    registry.tag("net:1", "prod")
    assert [registry.rollback("net", "prod").number for _ in range(2)] == [3, 2]
    registry.untag("net", "prod")
    assert registry.rollback("net", "prod").number == 2
    registry.delete("net:1")
    with pytest.raises(NotFoundError, match=r"to version 1.*weightsvc undelete net:1"):
        registry.rollback("net", "prod")
    registry.undelete("net:1")
    assert registry.rollback("net", "prod").tags == ["prod"]
    with pytest.raises(ConflictError, match="no earlier version"):
        registry.rollback("net", "prod")
    with pytest.raises(NotFoundError, match="Did you mean 'prod'"):
        registry.rollback("net", "prd")


def test_a_rollback_to_a_freed_version_names_the_earlier_one_that_is_left(registry, upkeep):
    saved(registry, *["net:prod"] * 3)
    registry.delete("net:2")
    upkeep.collect(Retention(grace=0))
    with pytest.raises(NotFoundError, match=r"to version 2.*net:1 is left: `weightsvc tag net:1 prod`"):
        registry.rollback("net", "prod")
    registry.delete("net:1")
    with pytest.raises(NotFoundError, match="None of the tag's earlier versions is left"):
        registry.rollback("net", "prod")
    assert tags_of(registry) == {3: ["prod"]}


def test_a_tag_moves_only_from_where_it_is_expected(registry):
    saved(registry, "net", "net")
    for wrong, right, ref in ((1, 0, "net:1"), (0, 1, "net:2"), (1, 2, "net:1")):
        with pytest.raises(ConflictError, match="not what the request expected"):
            registry.tag(ref, "prod", if_at=wrong)
        registry.tag(ref, "prod", if_at=right)
    assert tags_of(registry) == {1: ["prod"], 2: []}
    with pytest.raises(FormatError, match="if_at"):
        registry.tag("net:1", "prod", if_at="1")


def test_undelete_undoes_the_last_deletion_until_gc(registry, upkeep):
    saved(registry, "net", "net:prod", "net:best")
    registry.delete("net:1")
    registry.delete("net", force=True)
    with pytest.raises(NotFoundError, match="weightsvc undelete net"):
        registry.versions("net")
    registry.save({"w": 9}, "net:best")
    assert [version.number for version in registry.undelete("net")] == [2, 3]
    assert tags_of(registry) == {2: ["prod"], 3: [], 4: ["best"]}
    upkeep.collect(Retention(grace=0))
    assert registry.open("net:prod")["w"][...] == 1
    for ref in ("net", "net:1", "net:2"):
        with pytest.raises(NotFoundError, match="not deleted, or gc has freed it"):
            registry.undelete(ref)


def test_gc_of_one_model_leaves_the_others(registry, upkeep):
    saved(registry, "net", "net", "other", "other", "other")
    registry.delete("other:3")
    assert upkeep.collect(Retention(keep_last=1, model="net", grace=0)).versions == ["net:1"]
    assert registry.undelete("other")[0].number == 3
    assert [registry.open(f"other:{number}")["w"][...] for number in (1, 2, 3)] == [2, 3, 4]
    with pytest.raises(NotFoundError, match="Did you mean 'net'"):
        upkeep.collect(Retention(keep_last=1, model="nett", grace=0))


def test_keep_days_spares_what_was_made_tagged_or_deleted_lately(registry, upkeep, monkeypatch):
    saved(registry, "net", "net:prod", "net", "net", "net")
    registry.delete("net:4")
    between = retention.now()
    registry.tag("net:5", "prod")
    registry.delete("net:3")
    saved(registry, "net", "net")
    monkeypatch.setattr(retention, "now", lambda: between + 2 * retention._DAY)
    assert upkeep.collect(Retention(keep_last=1, keep_days=2, grace=0)).versions == ["net:1"]
    with pytest.raises(NotFoundError, match="can bring back 'net:1', 'net:3'"):
        registry.undelete("net:4")
    assert registry.rollback("net", "prod").number == 2


def test_watch_waits_for_a_tag_and_follows_it(registry):
    watched = registry.watch("net:prod", interval=0.01)
    later = threading.Timer(0.1, saved, (registry, "net:prod"))
    later.start()
    assert next(watched)["w"][...] == 0
    later.join()
    later = threading.Timer(0.1, saved, (registry, "net", "net:prod"))
    later.start()
    assert next(watched).ref.endswith("net:3")
    later.join()
    with pytest.raises(FormatError, match="never moves"):
        registry.watch("net:1")


def test_parents(registry, tmp_path):
    base = registry.save({"w": 1}, "base:prod")
    file = tmp_path / "base.npz"
    base.export(file)
    elsewhere = weightsvc.connect(tmp_path / "elsewhere").save({"w": 1}, "base")
    for what in (base, weightsvc.open(file), elsewhere, {"v": base["w"]}, {"w": 1}):
        registry.save(what, "net")
    registry.save(base, "net", parents=[])
    registry.save(
        {"w": 1}, "net", parents=["base:prod", file, "https://me:secret@example.org/m.h5?key=secret"]
    )
    assert [version.parents for version in registry.versions("net")] == [
        *(["base:1"], [str(file)], [f"{tmp_path}/elsewhere/base:1"], ["base:1"], [], []),
        ["base:1", str(file), "https://example.org/m.h5"],
    ]
    for parents, error in ((["base:9"], NotFoundError), ([7], FormatError), (["x" * 2000], LimitError)):
        with pytest.raises(error):
            registry.save({"w": 1}, "net", parents=parents)


def test_a_token_is_the_actor_and_sees_no_parent_that_it_may_not_read(registry_path):
    secret = weightsvc.save({"w": 1}, "secret")
    weightsvc.save({"w": 1}, "team-a")
    weightsvc.save({"w": 1}, "team-a", parents=[secret, "team-a:1", "https://example.org/secret:1"])
    _, token = backend_for().upkeep.create_token("nightly", "write", "team-*", None)
    with serve_in_thread(registry_path) as server:
        registry = weightsvc.connect(server.url, token=token)
        registry.tag("team-a:2", "prod")
        assert registry.history("team-a")[0].actor == "nightly"
        assert registry.versions("team-a")[1].parents == ["team-a:1"]
        assert (
            b"secret" not in server.get("/v1/models/team-a/versions/2", Authorization=f"Bearer {token}").data
        )
