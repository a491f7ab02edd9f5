import dataclasses
import math
from typing import Annotated

import typer

from weightsvc._cli.options import ImportOption, JsonOption, RegistryOption
from weightsvc._cli.output import print_json, say
from weightsvc._cli.tensorflow import load_stored_model


def verify(
    ref: Annotated[str, typer.Argument(help="A version that was saved with a probe.")],
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error allowed. Default: 1e-4.")
    ] = None,
    modules: ImportOption = None,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild a stored model, and check that each layer computes what it did when it was saved."""
    from weightsvc import _sources

    with _sources.open(ref) as checkpoint:
        from weightsvc._calls.restoring import verify
        from weightsvc._frameworks.probe_format import read_probe

        # With no probe, whatever keeps the model from loading is not worth mending.
        read_probe(checkpoint)
        found = verify(load_stored_model(checkpoint, modules), checkpoint, tolerance=tolerance)
    if as_json:
        print_json(
            dataclasses.asdict(
                found, dict_factory=lambda items: {k: None if v == math.inf else v for k, v in items}
            )
        )
    else:
        say(found)
    raise typer.Exit(0 if found.ok else 1)
