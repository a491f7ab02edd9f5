"""Damaged bytes are never returned as data, and the same push heals them."""

import pytest

import weightsvc
from tests.values import assert_same, counting, flip_bit
from weightsvc import CorruptionError
from weightsvc._client import manifests

TABLE = counting(2000, 256)
PACK_HEADER_BYTES = 64


def only_file(folder):
    [path] = folder.iterdir()
    return path


def test_a_flipped_bit_fails_just_the_reads_that_touch_its_block(registry, directory):
    table = registry.save({"table": TABLE}, "net")["table"]
    flip_bit(only_file(directory / "packs"), PACK_HEADER_BYTES + 100 * 1024)
    for index in (..., 100, [3, 100], slice(None, None, 50), (slice(None), 7)):
        with pytest.raises(CorruptionError, match=r"'table' in net:1 is damaged.*Push the same weights"):
            table[index]
    assert_same(table[:90], TABLE[:90])
    assert_same(table[[3, 500, 1999]], TABLE[[3, 500, 1999]])


@pytest.mark.parametrize(
    "damage",
    [lambda pack: flip_bit(pack, 5000), lambda pack: pack.write_bytes(b"short"), lambda pack: pack.unlink()],
    ids=["flipped", "cut", "gone"],
)
def test_pushing_the_same_weights_heals(registry, directory, damage):
    first = registry.save({"table": TABLE}, "net")
    damage(only_file(directory / "packs"))
    with pytest.raises(CorruptionError):
        first.read()
    registry.save({"table": TABLE}, "again")
    assert_same(first["table"][...], TABLE)


def test_a_damaged_manifest(registry, place, directory):
    registry.save({"table": TABLE}, "net")
    flip_bit(only_file(directory / "manifests"), 40)
    manifests._parsed.clear()
    with pytest.raises(CorruptionError, match="manifest of net:1 is damaged"):
        weightsvc.connect(place[0]).open("net:1")
