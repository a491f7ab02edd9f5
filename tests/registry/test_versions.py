"""Models, versions and tags, in every kind of Registry."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.frameworks.watched import Watched
from tests.values import STORABLE_DTYPES, assert_same, counting
from weightsvc import Checkpoint, ConflictError, CorruptionError, FormatError, LimitError, NotFoundError


def weights(start):
    return {"w": counting(3, 2, start=start)}


def test_an_empty_registry(registry):
    assert registry.models() == []
    with pytest.raises(NotFoundError, match="No model 'net'"):
        registry.open("net:latest")


def test_every_kind_of_ref(registry):
    first = registry.save(weights(1), "net:prod")
    second = registry.save(weights(2), "net")
    assert first.ref.endswith("net:1")
    assert first.digest != second.digest
    refs = {"net:1": 1, "net:prod": 1, f"net@{first.digest}": 1, f"net@{first.digest[:8]}": 1}
    for ref, start in (refs | {"net:2": 2, "net:latest": 2, second.ref: 2}).items():
        assert_same(registry.open(ref)["w"][...], weights(start)["w"])


def test_what_is_not_there_is_named(registry):
    registry.save(weights(1), "gravnet:prod")
    for ref, message in {
        "gravnt:1": "Did you mean 'gravnet'",
        "gravnet:2": "The newest is gravnet:1",
        f"gravnet:{10**30}": "The newest is gravnet:1",
        "gravnet:prd": "Did you mean 'prod'",
        "gravnet@00000000": "No version",
    }.items():
        with pytest.raises(NotFoundError, match=message):
            registry.open(ref)


def test_a_tag_is_resolved_once(registry):
    registry.save(weights(1), "net:prod")
    opened = registry.open("net:prod")
    registry.save(weights(2), "net:prod")
    assert_same(opened["w"][...], weights(1)["w"])
    assert registry.open("net:prod").ref.endswith("net:2")


def test_tags_move_and_go(registry):
    registry.save(weights(1), "net:a")
    registry.save(weights(2), "net")
    registry.tag("net:a", "b")
    registry.tag("net:latest", "a")
    assert [version.tags for version in registry.versions("net")] == [["b"], ["a"]]
    registry.untag("net", "a")
    with pytest.raises(NotFoundError, match="No tag 'a'"):
        registry.untag("net", "a")
    for tag in ("latest", "7", "a b"):
        with pytest.raises(FormatError):
            registry.tag("net:1", tag)


def test_a_number_is_never_reused(registry):
    registry.save(weights(1), "net")
    registry.save(weights(2), "net")
    registry.delete("net:latest")
    assert registry.save(weights(3), "net").ref.endswith("net:3")
    registry.delete("net")
    assert registry.models() == []
    assert registry.save(weights(1), "net").ref.endswith("net:4")


def test_what_is_tagged_is_deleted_only_by_force(registry):
    for doomed in ("net:1", "net"):
        registry.save(weights(1), "net:prod")
        with pytest.raises(ConflictError, match="tagged 'prod'"):
            registry.delete(doomed)
        assert registry.models() == ["net"]
        registry.delete(doomed, force=True)
        assert registry.models() == []


def test_every_dtype_and_layout_survives(registry):
    values = {dtype: counting(2, 3, dtype=dtype) for dtype in STORABLE_DTYPES}
    values |= {"transposed": counting(4, 5).T, "scalar": np.float32("nan"), "empty": counting(2, 0)}
    read = registry.save({**values, "swapped": counting(3).astype(">f4"), "text": ["é", ""]}, "net").read()
    for name, value in values.items():
        assert_same(read[name], value)
    assert_same(read["swapped"], counting(3))
    assert read["text"].tolist() == ["é".encode(), b""]


def test_equal_chunks_are_stored_once(registry):
    backbone = counting(1000, 1000)
    registry.save({"backbone": backbone, "tied": backbone, "head": counting(10)}, "base")
    registry.save({"renamed": backbone, "head": counting(10, start=5)}, "tuned")
    sizes = [(v.size, v.new_size) for model in registry.models() for v in registry.versions(model)]
    assert sizes == [(8_000_040, 4_000_040), (4_000_040, 40)]


def test_metadata(registry):
    saved = registry.save(weights(1), "net", metadata={"loss": np.float32(0.5), "é": [None, {"a": True}]})
    assert saved.metadata == registry.versions("net")[0].metadata == {"loss": 0.5, "é": [None, {"a": True}]}
    assert registry.save(saved, "copy").digest == saved.digest


def test_a_scope_can_be_saved_as_a_model(registry):
    whole = registry.save({"encoder/w": counting(2), "head/w": counting(3)}, "net")
    assert list(registry.save(whole.scope("encoder"), "encoder")) == ["w"]


def test_bad_input_is_refused_and_leaves_no_version(registry):
    for what, metadata, error, message in (
        ({}, None, FormatError, "nothing to save"),
        ({"a//b": 1}, None, FormatError, "empty, '.' or '..' segment"),
        ({"a\n": 1}, None, FormatError, "control character"),
        ({"x" * 1025: 1}, None, FormatError, "longer than 1024 bytes"),
        ({"w": [[1], [2, 3]]}, None, FormatError, "Cannot save 'w'"),
        ({"w": [None]}, None, FormatError, "found a NoneType"),
        ({"w": 1}, {"seen": {1}}, FormatError, r"metadata\['seen'\] is a set"),
        ({"w": 1}, {"log": "x" * 2**20}, LimitError, "metadata takes"),
    ):
        with pytest.raises(error, match=message):
            registry.save(what, "net", metadata=metadata)
    assert registry.models() == []


def test_the_step_that_diverged_is_saved(registry):
    metrics = {"loss": float("nan"), "norms": np.float32([1, np.inf]), "worst": {"logit": -np.float64("inf")}}
    stored = {"loss": "nan", "norms": [1, "inf"], "worst": {"logit": "-inf"}}
    assert registry.save({"w": 1}, "net", metadata=metrics).metadata == stored
    draft = registry.draft("net", "diverged")
    draft.write("w", 2)
    for _ in range(2):
        assert draft.commit(metadata=metrics).metadata == stored


def test_a_push_that_fails_half_way_leaves_no_version_and_moves_no_tag(registry):
    registry.save(weights(1), "net:prod")
    values = {"sent": counting(9_000_000, dtype="int32"), "damaged": counting(9_000_000)}
    with pytest.raises(CorruptionError):
        registry.save(Checkpoint(Watched(values, damaged="damaged")), "net:prod")
    assert [(version.number, version.tags) for version in registry.versions("net")] == [(1, ["prod"])]


@pytest.mark.usefixtures("real_migrations")
def test_concurrent_writers_each_get_a_number(registry):
    with ThreadPoolExecutor(8) as pool:
        refs = list(pool.map(lambda start: registry.save(weights(start), "net:best").ref, range(16)))
    assert [version.number for version in registry.versions("net")] == list(range(1, 17))
    for start, ref in enumerate(refs):
        assert_same(registry.open(ref)["w"][...], weights(start)["w"])
