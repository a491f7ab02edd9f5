"""Four more stores of format 1, for the tests of its upgrade. Each is a folder of upgrades_1.tar.xz.

The first release (commit a8ba08b) made them, by running this file with the archive's path and the URL of an
empty PostgreSQL 15 database. Do not run it again: the archive stands for what users have.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import weightsvc

# Today's push would write an index for a manifest with so many variables.
MANY = {f"layer_{number}/bias": np.float32([number]) for number in range(600)}


def freeze_for_crashes(directory):
    """Make what `prepare` in tests/store/crashing.py makes: versions, a tag, a deletion and an open draft."""

    def weights(*numbers):
        return {f"w{number}": np.arange(number, number + 25_000).astype("float32") for number in numbers}

    registry = weightsvc.connect(directory)
    registry.save(weights(1, 2, 3, 4), "net")
    registry.save(weights(1), "net:prod")
    registry.save(weights(5), "net")
    registry.delete("net:1")
    for name, value in weights(6, 7).items():
        registry.draft("net", "d").write(name, value)


def freeze_with_stale_catalog(directory):
    """Save two versions, and then put back the catalog that knew only the first."""
    registry, catalog = weightsvc.connect(directory), directory / "catalog.sqlite"
    registry.save({"w": 1}, "net")
    backup = catalog.read_bytes()
    registry.save({"w": 2}, "net", metadata={"step": 9})
    catalog.write_bytes(backup)


def freeze_with_postgres(directory, url):
    """Save two versions and make a token. The blobs go to `directory`, and the dump beside it."""
    from weightsvc._sources import backend_for

    os.environ.update(WEIGHTSVC_REGISTRY=str(directory), WEIGHTSVC_DATABASE_URL=url)
    for number in (1, 2):
        weightsvc.save({"w": number}, "net:prod")
    backend_for().upkeep.create_token("", "read", "*", None)
    dump = subprocess.check_output(["pg_dump", "--no-owner", "--inserts", url], text=True)
    # Lines that start with a backslash are commands of psql, and not SQL.
    statements = [line for line in dump.splitlines(keepends=True) if not line.startswith("\\")]
    directory.with_suffix(".sql").write_text("".join(statements))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "w:xz") as archive:
        freeze_for_crashes(Path(scratch, "crashes"))
        freeze_with_stale_catalog(Path(scratch, "stale"))
        weightsvc.connect(Path(scratch, "many")).save(MANY, "net")
        freeze_with_postgres(Path(scratch, "postgres"), sys.argv[2])
        archive.add(scratch, ".")
