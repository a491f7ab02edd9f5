"""The public names and signatures are those in public_names.txt, so that no change to them is an accident.

With PyTorch on the path, `python -m tests.test_public_names` rewrites that file.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import weightsvc

SNAPSHOT = Path(__file__).with_name("public_names.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, value):
    """Yield the lines of the snapshot for one public name, and for its members if it is a class."""
    if inspect.isfunction(value):
        yield name + signature(value)
    elif inspect.isclass(value):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if not f.name.startswith("_"))
        elif "__init__" in vars(value) and value.__bases__[0].__module__.startswith("keras"):
            yield name + signature(value.__init__)
        else:
            for member, item in vars(value).items():
                if not member.startswith("_"):
                    yield from describe(f"{name}.{member}", item)
    else:
        yield name


def surface_of(*module_names):
    for module_name in module_names:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            yield from describe(f"{module_name}.{name}", getattr(module, name))


def public_surface():
    names = {info.name for info in pkgutil.iter_modules(weightsvc.__path__) if info.name[0] != "_"}
    submodules = [f"weightsvc.{name}" for name in sorted(names - {"torch"})]
    return list(surface_of("weightsvc", *submodules, "weightsvc_api"))


def torch_surface():
    submodules = ("checkpoint", "cluster", "lightning", "ops", "transformers")
    return list(surface_of("weightsvc.torch", *(f"weightsvc.torch.{name}" for name in submodules)))


def snapshot(of_torch):
    lines = SNAPSHOT.read_text().splitlines()
    return [line for line in lines if line.startswith("weightsvc.torch.") == of_torch]


def test_public_names_and_signatures_match_the_snapshot():
    assert public_surface() == snapshot(of_torch=False)


@pytest.mark.slow
def test_the_names_for_pytorch_match_the_snapshot():
    assert torch_surface() == snapshot(of_torch=True)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, weightsvc; sys.exit(' '.join({'numpy', 'tensorflow'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_error_is_one_that_tensorflow_swallows():
    errors = [getattr(weightsvc, name) for name in weightsvc.__all__ if name.endswith("Error")]
    assert all(issubclass(error, weightsvc.WeightsvcError) for error in errors)
    assert not any(issubclass(error, ValueError | TypeError) for error in errors)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in public_surface() + torch_surface()))
