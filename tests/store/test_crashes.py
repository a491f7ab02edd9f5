"""After a kill or a full disk, an acknowledged version survives, and any other is whole or absent."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

import weightsvc
from tests.store.crashing import OPERATIONS
from tests.values import assert_same, counting
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["killed", "disk full"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_at_every_step(operation, fate, tmp_path):
    command = [sys.executable, "-m", "tests.store.crashing", operation, fate, tmp_path]
    steps = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE).stdout
    assert int(steps) >= 3


@pytest.mark.parametrize("what", ["numpy.arange(10**6)", "1"], ids=["a pack", "the catalog"])
def test_a_write_that_the_system_refuses(what):
    weightsvc.save({"w": counting(3)}, "net:prod")
    code = f"""
import numpy, resource, weightsvc
resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if {what!r} == "1" else 10**6, resource.RLIM_INFINITY))
try:
    weightsvc.save(dict(w={what}), "net:prod")
except weightsvc.UnavailableError:
    print("refused")
"""
    assert subprocess.run([sys.executable, "-B", "-c", code], stdout=subprocess.PIPE).stdout == b"refused\n"
    assert_same(weightsvc.open("net:prod")["w"][...], counting(3))
    assert weightsvc.save({"w": 1}, "net").ref == "net:2"


@pytest.mark.slow
def test_16_processes_create_and_write_one_registry():
    code = """
import os, numpy, weightsvc, weightsvc._store.store, alembic.command
for number in range(16):
    if os.fork() == 0:
        weightsvc.save({"shared": numpy.arange(10**5), "own": number}, "net:best")
        os._exit(0)
assert not any(os.wait()[1] for _ in range(16))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert sorted(weightsvc.open(f"net:{number}")["own"][...] for number in range(1, 17)) == list(range(16))
    assert weightsvc.open("net:best").ref == "net:16"


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "test", disk], capture_output=True)
    if mounted.returncode:
        pytest.skip("This needs the right to mount a tmpfs.")
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", str(disk / "registry"))
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("in_one_pack", [False, True])
def test_rm_and_gc_get_out_of_a_wholly_full_disk(small_disk, in_one_pack):
    kept = {"kept": counting(100_000)}
    doomed = {f"w{number}": counting(500, start=number + 1) for number in range(2500)}
    if in_one_pack:
        weightsvc.save(kept, "half")
        weightsvc.save(kept, "half")
    else:
        # Repacking the first of these needs more room than there is before the model "doomed" is gone.
        weightsvc.save({"a": counting(400_000, start=5), "b": counting(500_000, start=6)}, "half")
        weightsvc.save({"a": counting(400_000, start=5)}, "half")
    weightsvc.save(doomed | {"kept": -kept["kept"]}, "doomed")
    weightsvc.save({"kept": -kept["kept"]} if in_one_pack else kept, "net")
    fill(small_disk)
    with pytest.raises(weightsvc.UnavailableError, match=r"No space left|disk is full"):
        weightsvc.save({"w": counting(7)}, "net")
    for ref in ("half:1", "doomed"):
        weightsvc.connect().delete(ref)
    assert backend_for().upkeep.collect(Retention(grace=0)).freed > 5_000_000
    assert weightsvc.save({"w": counting(500_000, start=9)}, "net").ref == "net:2"
    assert backend_for().upkeep.check().damaged == {}
    assert (small_disk / "registry/reserve").exists()
