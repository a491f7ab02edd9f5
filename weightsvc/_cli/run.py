from pathlib import Path
from typing import Annotated

import typer

from weightsvc._base.terminal import progress_bar
from weightsvc._cli.options import ImportOption, RegistryOption
from weightsvc._cli.output import say
from weightsvc._cli.tensorflow import load_stored_model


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
    modules: ImportOption = None,
    registry: RegistryOption = None,
) -> None:
    """Run a stored model, on the GPU if there is one."""
    from weightsvc import _sources
    from weightsvc._checkpoint.memory import checkpoint_from_values

    with _sources.open(inputs) as given, _sources.open(ref) as checkpoint:
        arrays, model = given.read(), load_stored_model(checkpoint, modules)
    from weightsvc._frameworks.keras.predict import predict

    with progress_bar("Running", in_bytes=False) as on_progress:
        results = predict(model, arrays, batch_size, on_progress)
    checkpoint_from_values(results).export(output)
    say(f"Wrote {', '.join(f'{name} {array.shape}' for name, array in results.items())} to {output}.")
