"""A call reports what it did, whatever another process does right after its commit."""

import pytest

import weightsvc
from weightsvc._store.persistence import Persistence


@pytest.fixture
def right_after_the_commit(monkeypatch):
    """Return a function that arranges for an action to run once the next change has been committed."""
    actions = []
    change = Persistence.change

    def change_and_act(*arguments):
        result = change(*arguments)
        if actions:
            actions.pop()()
        return result

    monkeypatch.setattr(Persistence, "change", change_and_act)
    return actions.append


def test_a_change_whose_version_is_deleted_next_is_not_refused(right_after_the_commit):
    registry = weightsvc.connect()
    for step in range(2):
        registry.save({"step": step}, "net:prod")

    def delete_all():
        registry.delete("net", force=True)

    right_after_the_commit(delete_all)
    version = registry.rollback("net", "prod")
    assert (version.number, version.tags) == (1, ["prod"])

    right_after_the_commit(delete_all)
    assert [version.number for version in registry.undelete("net")] == [1, 2]

    registry.undelete("net")
    right_after_the_commit(delete_all)
    registry.tag("net:2", "best")
    assert registry.models() == []


def test_a_commit_does_not_undo_a_rollback(right_after_the_commit):
    registry = weightsvc.connect()
    registry.save({"step": 1}, "net:prod")
    draft = registry.draft("net", "second")
    draft.write("step", 2)

    right_after_the_commit(lambda: registry.rollback("net", "prod"))
    assert draft.commit("prod").ref == "net:2"
    assert registry.open("net:prod").ref == "net:1"

    # Nor does a worker that is run again, though it may still set a tag of its own.
    draft.commit("prod")
    draft.commit("best")
    assert [version.tags for version in registry.versions("net")] == [["prod"], ["best"]]
