"""The verb `backup`, which copies a registry to a directory or to S3."""

import math
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._base.limits import GRACE_DAYS
from weightsvc._base.names import abridge
from weightsvc._base.terminal import progress_bar
from weightsvc._cli.common import (
    JsonOption,
    RegistryOption,
    count_text,
    print_json,
    print_to_stderr,
    say,
    size_text,
)

if TYPE_CHECKING:
    from weightsvc._store.upkeep.backup import BackedUp


def backup(
    destination: Annotated[
        str, typer.Argument(help="A directory or s3://BUCKET/PREFIX that is empty, or holds the last backup.")
    ],
    grace: Annotated[
        float,
        typer.Option(min=0, metavar="DAYS", help="How long the backup keeps what the registry has freed."),
    ] = GRACE_DAYS,
    before: Annotated[
        datetime | None,
        typer.Option(
            metavar="TIME", help="Copy the registry as it was before this local time, as `log` shows it."
        ),
    ] = None,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy what is new in the registry to a backup, and verify it. It is safe beside pushes and gc."""
    from weightsvc._sources import backend_for
    from weightsvc._store.store import Store
    from weightsvc._store.upkeep.backup import back_up

    if math.isnan(grace):
        raise typer.BadParameter("expected a number.", param_hint="--grace")
    store = backend_for()
    if not isinstance(store, Store):
        raise FormatError(f"{store.location} is a server. Run `backup` on its machine, with its settings.")
    with progress_bar("Backing up") as on_progress:
        report = back_up(store.persistence, destination, grace, on_progress, before)
    if as_json:
        print_json(report)
    else:
        _print_backed_up(report)
    if report.deleted:
        print_to_stderr("warning", f"These deleted versions are damaged: {', '.join(report.deleted)}.")
    if before and report.incomplete:
        raise NotFoundError(
            f"{store.location} no longer has {', '.join(report.incomplete)} whole. All else was copied. "
            "To leave out what was freed, give a later time."
        )
    if report.damaged or report.incomplete:
        _print_damage(report, store.location)
        raise typer.Exit(1)


def _print_backed_up(report: "BackedUp") -> None:
    if report.mended:
        say(f"Mended {abridge(report.mended)} in {report.destination}. If this recurs, check its storage.")
    say(
        f"Backed up {count_text(report.versions, 'version')} to {report.destination}, up to record "
        f"{report.record}. Copied {size_text(report.copied)}, and verified {size_text(report.verified)}."
    )
    if report.freed:
        say(f"Freed {size_text(report.freed)} that the registry had freed.")
    if report.waiting:
        say(f"Kept {size_text(report.waiting)} that the registry has freed. A later backup frees it.")


def _print_damage(report: "BackedUp", source: str) -> None:
    if rescued := [ref for ref in report.damaged if ref not in report.incomplete]:
        print_to_stderr(
            "error",
            f"{source} has a damaged copy of {', '.join(rescued)}, which the backup has whole. "
            "To heal it, back up in the other direction, or push the same weights again.",
        )
    if report.incomplete:
        print_to_stderr(
            "error",
            f"{source} has no whole copy of {', '.join(report.incomplete)}, so the backup has none either. "
            "All else is backed up. Push the same weights again to heal it, or delete it. "
            "`weightsvc check` names the variables.",
        )
