from typing import Annotated

import typer

from weightsvc._cli.options import DryRunOption, JsonOption, RegistryOption
from weightsvc._cli.output import count_text, print_json, say, size_text


def gc(
    keep_last: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Delete all but each model's newest N and its tagged versions."
        ),
    ] = None,
    expire_hours: Annotated[
        float | None,
        typer.Option(
            min=0, help="Drop drafts and pushes that have been idle this long. Default: 168 and 24."
        ),
    ] = None,
    dry_run: DryRunOption = False,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reclaim the space that nothing needs. It is safe beside pushes and readers."""
    from weightsvc._sources import backend_for

    done = backend_for().upkeep.collect(keep_last, expire_hours, dry_run)
    if as_json:
        print_json(done)
        return
    for what in (*done.versions, *(f"the draft {draft}" for draft in done.drafts)):
        say(f"{'Would delete' if dry_run else 'Deleted'} {what}")
    work = f"{count_text(done.chunks, 'chunk')} unused, {count_text(done.repacked, 'pack')} mostly dead"
    say(f"{'Would free' if dry_run else 'Freed'} {size_text(done.freed)}: {work}.")
