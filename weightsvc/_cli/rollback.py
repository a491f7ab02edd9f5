from typing import Annotated

import typer

from weightsvc._cli.options import RegistryOption
from weightsvc._cli.output import say
from weightsvc._registry.refs import check_tag, parse_ref


def rollback(
    ref: Annotated[str, typer.Argument(metavar="MODEL:TAG")], registry: RegistryOption = None
) -> None:
    """Return a tag to its previous version. A second call goes further back."""
    from weightsvc._calls.registries import roll_back
    from weightsvc._sources import backend_for

    found = parse_ref(ref)
    if found.selector is None or found.selector.isdecimal():
        raise typer.BadParameter(f"expected a tag, as in {found.model}:prod.", param_hint="MODEL:TAG")
    version = roll_back(backend_for(found.server), found.model, check_tag(found.selector))
    say(f"{found} is now version {version.number}.")
