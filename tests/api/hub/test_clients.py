"""Hugging Face's own clients on /hub, each kind in a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import services

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def run_apart(checks, tmp_path, *first_on_path):
    services.program("nginx")
    path = os.pathsep.join(filter(None, [*map(str, first_on_path), os.environ.get("PYTHONPATH")]))
    options = ["-q", "-p", "tests.api.hub.plugin", "-p", "no:cacheprovider", "--basetemp", tmp_path]
    # The current huggingface_hub registers a plugin that the older one lacks.
    options += ["-p", "no:huggingface_hub"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", HERE / checks, *options],
        cwd=HERE.parents[2],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def frameworks_folder():
    found = importlib.util.find_spec("transformers")
    services.require(found, "transformers")
    return Path(found.origin).parents[1]


def test_huggingface_hub(tmp_path):
    run_apart("downloads.py", tmp_path)


def test_huggingface_hub_before_1_0(tmp_path):
    older = frameworks_folder() / "older"
    services.require((older / "huggingface_hub").is_dir(), "huggingface_hub 0.36")
    run_apart("downloads.py", tmp_path, older)


def test_the_libraries_that_load_models(tmp_path):
    frameworks_folder()
    run_apart("libraries.py", tmp_path)
