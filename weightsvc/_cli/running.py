"""The verbs that run a model or an op: `demo`, `run`, `verify` and `doctor`.

Only these load Keras or TensorFlow. That takes seconds and prints many notices, so each verb loads them as
late as it can, through the functions at the end of this file, which hide the notices.
"""

import contextlib
import dataclasses
import importlib.util
import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weightsvc._base.environment import installed_version, require_tensorflow
from weightsvc._base.errors import NotFoundError, UnavailableError
from weightsvc._base.terminal import progress_bar
from weightsvc._cli.common import JsonOption, RegistryOption, print_json, print_table, say

if TYPE_CHECKING:
    from weightsvc._checkpoint.checkpoint import Checkpoint

_STDERR_DESCRIPTOR = 2

_ImportOption = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="A module that registers your own layers."),
]


def demo(registry: RegistryOption = None) -> None:
    """Train a small GravNet, save it, serve it and restore it.

    It uses a temporary registry, unless --registry names one.
    """
    say("Loading TensorFlow...")
    _import_tensorflow()
    from weightsvc._cli.demo import run_demo

    with tempfile.TemporaryDirectory(prefix="weightsvc-demo-") as temporary_registry:
        run_demo(registry or temporary_registry)


def run(
    ref: Annotated[
        str, typer.Argument(help="A version that was saved from a Keras model, or a .keras or .h5 file.")
    ],
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUT.npz", help="An array for each input, by its name.")
    ],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUTPUT.npz")],
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="Events at a time if the inputs have row splits, else rows. Default: all at once."
        ),
    ] = None,
    modules: _ImportOption = None,
    registry: RegistryOption = None,
) -> None:
    """Run a stored model, on the GPU if there is one."""
    from weightsvc import _sources
    from weightsvc._checkpoint.checkpoint import sources_of, with_sources
    from weightsvc._checkpoint.memory import checkpoint_from_values

    with _sources.open(inputs) as input_file, _sources.open(ref) as checkpoint:
        arrays = input_file.read()
        model = _load_model(checkpoint, modules)
    from weightsvc._frameworks.keras.predict import predict

    with progress_bar("Running", in_bytes=False) as on_progress:
        results = predict(model, arrays, batch_size, on_progress)
    # An export never replaces its sources.
    sources = [*sources_of(input_file), *sources_of(checkpoint)]
    with_sources(checkpoint_from_values(results), sources).export(output)
    written = ", ".join(f"{name} {array.shape}" for name, array in results.items())
    say(f"Wrote {written} to {output}.")


def verify(
    ref: Annotated[str, typer.Argument(help="A version that was saved with a probe.")],
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error allowed. Default: 1e-4.")
    ] = None,
    modules: _ImportOption = None,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild a stored model, and check that each layer computes what it did when it was saved."""
    from weightsvc import _sources
    from weightsvc._calls.restoring import verify as verify_model
    from weightsvc._frameworks.probes import read_probe

    with _sources.open(ref) as checkpoint:
        # A missing probe is reported first, so that nobody repairs a model that cannot be verified anyway.
        read_probe(checkpoint)
        verification = verify_model(_load_model(checkpoint, modules), checkpoint, tolerance=tolerance)
    if as_json:
        print_json(dataclasses.asdict(verification, dict_factory=_with_none_for_infinity))
    else:
        say(verification)
    if not verification.ok:
        raise typer.Exit(1)


def _with_none_for_infinity(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the fields as a dict that JSON can hold."""
    return {name: None if value == math.inf else value for name, value in fields}


def doctor(registry: RegistryOption = None, as_json: JsonOption = False) -> None:
    """Show versions, devices and back ends, and check the KNN ops' values and gradients on each device."""
    _import_tensorflow()
    from weightsvc._gnn.doctor import examine_devices

    installation = _describe_installation()
    devices = list(examine_devices())
    is_healthy = not any(fault for device in devices for fault in device.faults.values())
    if as_json:
        print_json({**installation, "devices": devices, "ok": is_healthy})
    else:
        say("".join(f"{name:<12}{value}\n" for name, value in installation.items()))
        rows, remarks = [], []
        for device in devices:
            if device.fallback:
                remarks.append(f"{device.device}: {device.fallback}")
            for op, fault in device.faults.items():
                rows.append((device.device, device.backend, op, "FAILED" if fault else "ok"))
                if fault:
                    remarks.append(f"{device.device}: {fault}")
        print_table(("DEVICE", "BACK END", "OP", "VALUES AND GRADIENTS"), rows)
        for remark in remarks:
            say(f"\n{remark}")
    if not is_healthy:
        raise typer.Exit(1)


def _describe_installation() -> dict[str, str]:
    import keras
    import numpy
    import tensorflow

    from weightsvc._sources import default_location

    return {
        "weightsvc": installed_version(),
        "python": platform.python_version(),
        "tensorflow": tensorflow.__version__,
        "keras": keras.__version__,
        "numpy": numpy.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "registry": default_location(),
    }


def _load_model(checkpoint: "Checkpoint", modules: list[str] | None) -> Any:
    """Rebuild a stored Keras model, after importing the modules that register the user's own layers."""
    _import_keras()
    from weightsvc._calls.load_model import load_model

    if modules:
        # This finds modules in the working directory, as `python -m` does.
        sys.path.append("")
        for module in modules:
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise NotFoundError(f"Cannot import {module!r}: {error}.") from None
    return load_model(checkpoint, compile=False)


def _import_tensorflow() -> None:
    """Import TensorFlow quietly. If it or Keras is not installed, the error says how to get them."""
    require_tensorflow()
    _import_quietly("tensorflow")


def _import_keras() -> None:
    """Import Keras quietly, on whichever back end it is set to use."""
    try:
        if not importlib.util.find_spec("keras"):
            # This raises the error that says how to install it.
            _import_tensorflow()
        _import_quietly("keras")
    except ImportError as error:
        raise UnavailableError(
            f"Running a model needs Keras and a back end: {error}. Install TensorFlow, or set KERAS_BACKEND "
            "to jax or torch."
        ) from error


def _import_quietly(module: str) -> None:
    """Import a module without TensorFlow's start-up notices, unless the user has set TF_CPP_MIN_LOG_LEVEL."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        importlib.import_module(module)
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # TensorFlow writes some notices before it reads that setting, and more when it looks for devices.
    with _stderr_hidden_unless_error():
        importlib.import_module(module)
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.config.list_physical_devices()


@contextlib.contextmanager
def _stderr_hidden_unless_error() -> Iterator[None]:
    """Collect what is written to standard error, also by C++ code, and show it only if the block raises."""
    with tempfile.TemporaryFile() as collected, os.fdopen(os.dup(_STDERR_DESCRIPTOR), "wb") as real_stderr:
        os.dup2(collected.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        except BaseException:
            collected.seek(0)
            real_stderr.write(collected.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(real_stderr.fileno(), _STDERR_DESCRIPTOR)
