"""weightsvc-lite is the same code without TensorFlow. .ci/installs installs it for real."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FULL, LITE = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "lite"))


def test_the_two_projects_differ_only_in_tensorflow():
    full, lite = FULL["project"], LITE["project"]
    extras = {
        name: [each.replace("weightsvc[", "weightsvc-lite[") for each in needs]
        for name, needs in full["optional-dependencies"].items()
        if name not in ("gpu", "dev")
    }
    assert lite == full | {
        "name": "weightsvc-lite",
        "description": lite["description"],
        "dependencies": [
            each for each in full["dependencies"] if not each.startswith(("tensorflow>", "keras>"))
        ],
        "optional-dependencies": extras,
    }
    assert LITE["build-system"] == FULL["build-system"]


def test_the_two_projects_have_the_same_packages():
    linked = [(ROOT / "lite" / name).resolve() for name in LITE["tool"]["scikit-build"]["wheel"]["packages"]]
    assert linked == [(ROOT / name).resolve() for name in FULL["tool"]["scikit-build"]["wheel"]["packages"]]


def test_the_two_projects_build_the_same_kernels():
    full, lite = FULL["tool"]["scikit-build"]["cmake"], LITE["tool"]["scikit-build"]["cmake"]
    assert lite == full | {"define": {"WEIGHTSVC_TENSORFLOW": False}}
    assert (ROOT / "lite" / lite["source-dir"]).resolve() == (ROOT / full["source-dir"]).resolve()


def test_all_has_every_extra_but_gpu_and_dev():
    extras = FULL["project"]["optional-dependencies"]
    assert extras["all"] == [f"weightsvc[{','.join(sorted(set(extras) - {'all', 'gpu', 'dev'}))}]"]


WITHOUT_TENSORFLOW = """
import importlib, json, pkgutil, sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import weightsvc

def refusal(load, *arguments):
    try:
        load(*arguments)
    except weightsvc.UnavailableError as error:
        return str(error) if isinstance(error, ImportError) else "no ImportError"

modules = [found.name for found in pkgutil.walk_packages(weightsvc.__path__, "weightsvc.")]
for name in modules:
    if "__main__" not in name and ".migrations." not in name:
        refusal(importlib.import_module, name)
print(json.dumps({name: said for name in weightsvc.__all__ if (said := refusal(getattr, weightsvc, name))}))
"""


@pytest.mark.slow
def test_what_needs_tensorflow_says_how_to_get_it():
    """A bare ModuleNotFoundError from any module ends the script."""
    refusals = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TENSORFLOW]))
    assert set(refusals) == {
        "callbacks",
        "hgcalml",
        "layers",
        "load_model",
        "ops",
        "restore_initializer",
        "testing",
    }
    assert all("pip install tensorflow" in said for said in refusals.values())
