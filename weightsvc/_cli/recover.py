import json
from typing import Annotated

import typer

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._cli.options import JsonOption, RegistryOption
from weightsvc._cli.output import complain, count_text, print_json, print_table, say
from weightsvc._registry.access import Actor, local_user
from weightsvc._registry.refs import check_model


def recover(
    adopt: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Make a version of MODEL from each manifest that no record explains."
        ),
    ] = None,
    discard: Annotated[bool, typer.Option("--discard", help="Let gc free those manifests instead.")] = False,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild a lost, stale or damaged catalog from the blobs."""
    from weightsvc._sources import backend_for
    from weightsvc._store.store import Store
    from weightsvc._store.upkeep import recover

    if adopt is not None and discard:
        raise typer.BadParameter("it contradicts --adopt.", param_hint="--discard")
    store, model = backend_for(), None if adopt is None else check_model(adopt)
    if not isinstance(store, Store):
        raise FormatError(f"{store.location} is a server. Run `recover` on its machine, with its settings.")
    done = recover.recover(store.persistence, Actor(local_user()), adopt=model, discard=discard)
    if as_json:
        print_json(done)
        return
    counts = (
        count_text(done.models, "model"),
        count_text(done.versions, "version"),
        count_text(done.tags, "tag"),
    )
    say("Rebuilt the catalog: {}, {} and {}. `weightsvc check` verifies their values.".format(*counts))
    if done.set_aside:
        say(f"The old catalog is kept as {done.set_aside}.")
    if done.lost_records:
        complain(
            "warning",
            f"The records {abridge(list(map(str, done.lost_records)))} are lost. Look over the tags. "
            "They may have revoked any token, so every token is revoked: `weightsvc token create` makes new "
            "ones.",
        )
    if done.is_closed and not done.tokens:
        say(
            "Its server asks for a token, and none is left. Make one with `weightsvc token create --role "
            "admin`."
        )
    if done.adopted:
        say(f"Adopted {abridge(done.adopted)}.")
    elif discard:
        say(f"`weightsvc gc` will free {count_text(len(done.strays), 'manifest')} that no record explains.")
    elif done.strays:
        rows = [(s.digest[:12], abridge(s.variables, 2), json.dumps(s.metadata)[:60]) for s in done.strays]
        print_table(("MANIFEST", "VARIABLES", "METADATA"), rows)
        say(
            "No record explains these, so gc spares them. Run this again with --adopt MODEL, or with "
            "--discard."
        )
