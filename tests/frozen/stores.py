"""Unpacking a frozen archive, and comparing what it holds."""

import tarfile
from pathlib import Path

import weightsvc
from tests.values import assert_same


def unpack(module, directory):
    """Extract the archive that lies beside `module` into `directory`."""
    with tarfile.open(Path(module.__file__).with_suffix(".tar.xz")) as archive:
        archive.extractall(directory, filter="data")


def assert_holds(ref, values):
    stored = weightsvc.open(ref).read()
    assert list(stored) == list(values)
    for name, value in values.items():
        assert_same(stored[name], value)
