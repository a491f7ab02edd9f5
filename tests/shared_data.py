"""Public test files, which live outside the project."""

import os
from pathlib import Path

import pytest


def shared_path(relative):
    """Return a path under WEIGHTSVC_TEST_DATA, or skip the calling test when that is unset."""
    root = os.environ.get("WEIGHTSVC_TEST_DATA")
    if not root:
        pytest.skip("WEIGHTSVC_TEST_DATA is not set")
    path = Path(root).resolve() / relative
    assert path.exists(), f"{path} is missing from the test data"
    return path
