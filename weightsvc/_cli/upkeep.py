"""The verbs that maintain a registry: `gc` frees space, `check` finds damage, and `recover` repairs it."""

import json
import math
import time
from typing import TYPE_CHECKING, Annotated

import typer

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import GRACE_DAYS
from weightsvc._base.names import abridge
from weightsvc._cli.common import (
    DryRunOption,
    JsonOption,
    RegistryOption,
    count_text,
    print_json,
    print_table,
    print_to_stderr,
    say,
    size_text,
    time_text,
)
from weightsvc._registry.access import Actor, local_user
from weightsvc._registry.refs import check_model, parse_ref

if TYPE_CHECKING:
    from weightsvc._registry.backend import Checked, Collected
    from weightsvc._store.upkeep.recover import Recovered


def gc(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Delete only this model's versions and drafts.")
    ] = None,
    keep_last: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Delete all but each model's newest N, and each tag's present and previous version.",
        ),
    ] = None,
    keep_days: Annotated[
        float | None,
        typer.Option(min=0, metavar="D", help="Keep what was made, tagged or deleted in the last D days."),
    ] = None,
    expire_hours: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="Drop drafts and pushes that have been idle this long. "
            "Default: 24 for pushes, 168 for empty drafts, and never for drafts with parts.",
        ),
    ] = None,
    grace: Annotated[
        float,
        typer.Option(
            min=0, metavar="DAYS", help="Free only what gc first found dead this long ago. 0 frees at once."
        ),
    ] = GRACE_DAYS,
    dry_run: DryRunOption = False,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reclaim the space that nothing needs. It is safe beside pushes and readers."""
    from weightsvc._registry.backend import Retention
    from weightsvc._sources import backend_for

    server = model_name = None
    if model is not None:
        ref = parse_ref(model)
        if ref.selector:
            raise typer.BadParameter(f"expected a model, such as {ref.model}.", param_hint="MODEL")
        server, model_name = ref.server, ref.model
    for option, value in {"--keep-days": keep_days, "--expire-hours": expire_hours, "--grace": grace}.items():
        if value is not None and math.isnan(value):
            raise typer.BadParameter("expected a number.", param_hint=option)
    retention = Retention(keep_last, expire_hours, keep_days, model_name, grace)
    collected = backend_for(server).upkeep.collect(retention, dry_run=dry_run)
    if as_json:
        print_json(collected)
    else:
        _print_collected(collected, dry_run)
        _warn_of_a_clock_ahead(collected, longest_wait_days=max(grace, keep_days or 0))


def _print_collected(collected: "Collected", dry_run: bool) -> None:
    deleted = "Would delete" if dry_run else "Deleted"
    freed = "Would free" if dry_run else "Freed"
    will_free = "would then free" if dry_run else "will free"
    for version in collected.versions:
        say(f"{deleted} {version}")
    for draft in collected.drafts:
        say(f"{deleted} the draft {draft}")
    for version in collected.purged:
        say(f"{freed} {version} for good")
    chunks = count_text(collected.chunks, "chunk")
    packs = count_text(collected.repacked, "pack")
    say(f"{freed} {size_text(collected.freed)}: {chunks} unused, {packs} mostly unused.")
    for waiting in collected.waiting:
        line = f"A gc after {time_text(waiting.until)} {will_free} {size_text(waiting.size)}."
        if waiting.versions:
            line += f" Until then, `weightsvc undelete` can bring back {', '.join(waiting.versions)}."
        say(line)
    if collected.waiting:
        say("With `--grace 0`, gc does not wait for the grace, and what it frees cannot be undeleted.")
    if collected.damaged:
        print_to_stderr(
            "warning",
            f"gc frees nothing while these versions lack data: {abridge(collected.damaged)}. "
            "`weightsvc recover` looks for other copies in the registry. If it finds none, push the same "
            "weights again to heal them, or delete them with `weightsvc rm`. For a manifest that has lost "
            "its name, `recover` says how to go on.",
        )
    if collected.strays:
        manifests = count_text(collected.strays, "manifest")
        say(f"Spared {manifests} that the journal does not mention; see `weightsvc recover`.")


def _warn_of_a_clock_ahead(collected: "Collected", longest_wait_days: float) -> None:
    """Say why a wait ends more than a day later than the options ask for."""
    if not collected.waiting:
        return
    days_left = (collected.waiting[-1].until.timestamp() - time.time()) / (24 * 3600)
    if days_left > longest_wait_days + 1:
        print_to_stderr(
            "warning",
            "A wait counts from the newest time that the registry has seen, which lies ahead of this clock. "
            "Check the clocks of the hosts that write to it.",
        )


def check(registry: RegistryOption = None, as_json: JsonOption = False) -> None:
    """Verify that the blobs alone would restore the registry, and name what is damaged."""
    from weightsvc._sources import backend_for

    checked = backend_for().upkeep.check()
    if as_json:
        print_json(checked)
    else:
        _print_checked(checked)
    if checked.damaged or checked.unreadable or checked.records or checked.packs:
        raise typer.Exit(1)


def _print_checked(checked: "Checked") -> None:
    rows = [(ref, name) for ref, names in checked.damaged.items() for name in names]
    rows += [(ref, "(all, since its manifest is damaged)") for ref in checked.unreadable]
    rows = [(f"{ref} (deleted)" if ref in checked.deleted else ref, name) for ref, name in rows]
    if rows:
        print_table(("VERSION", "DAMAGED VARIABLE"), rows)

    advice = []
    if checked.unreadable:
        advice.append("Push the same weights, with the same metadata, to heal them, or restore a backup.")
    elif checked.damaged:
        advice.append("Push the same weights again to heal them, or restore a backup.")
    if checked.deleted:
        advice.append("A deleted version needs no healing once `weightsvc gc` has freed it.")
    if checked.packs:
        packs = count_text(len(checked.packs), "pack")
        say(f"A restore could not rely on the index of {packs}: {abridge(checked.packs)}.")
        advice.append("`weightsvc recover` moves their chunks into new packs.")
    if checked.records:
        say(f"The journal has {count_text(len(checked.records), 'damaged or missing record')}.")
        advice.append("`weightsvc recover` heals the journal.")
    verdict = " ".join(advice) or "All is intact."
    say(f"Checked {count_text(checked.versions, 'version')}, {size_text(checked.size)}. {verdict}")


def recover(
    adopt: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Make a version of MODEL from each manifest that the journal does not mention.",
        ),
    ] = None,
    discard: Annotated[bool, typer.Option("--discard", help="Let gc free those manifests instead.")] = False,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild a lost, stale or damaged catalog from the blobs."""
    from weightsvc._sources import backend_for
    from weightsvc._store.store import Store
    from weightsvc._store.upkeep.recover import recover as recover_catalog

    if adopt is not None and discard:
        raise typer.BadParameter("it contradicts --adopt.", param_hint="--discard")
    store = backend_for()
    if adopt is not None:
        check_model(adopt)
    if not isinstance(store, Store):
        raise FormatError(f"{store.location} is a server. Run `recover` on its machine, with its settings.")
    recovered = recover_catalog(store.persistence, Actor(local_user()), adopt=adopt, discard=discard)
    if as_json:
        print_json(recovered)
    else:
        _print_recovered(recovered)
        _print_unrecorded_manifests(recovered, discard)
    # A lost record may have saved any stray, whose name is then unknown.
    may_have_lost_more = recovered.lost_records and recovered.strays and not (adopt or discard)
    if recovered.lost or may_have_lost_more:
        raise typer.Exit(1)


def _print_recovered(recovered: "Recovered") -> None:
    models = count_text(recovered.models, "model")
    versions = count_text(recovered.versions, "version")
    tags = count_text(recovered.tags, "tag")
    say(f"Rebuilt the catalog: {models}, {versions} and {tags}. `weightsvc check` verifies their values.")
    if recovered.set_aside:
        say(f"The old catalog is kept as {recovered.set_aside}.")
    if recovered.mended_packs:
        say(f"Moved the chunks out of {count_text(len(recovered.mended_packs), 'pack')} into new ones.")
    for ref, reason in recovered.lost.items():
        say(f"Could not bring back {ref}: {reason}.")
    if recovered.lost:
        say(
            "To heal a version that lacks chunks or its manifest, push the same weights with the same "
            "metadata, or copy the missing blobs from a backup and run this again."
        )
    if recovered.lost_records:
        numbers = abridge([str(number) for number in recovered.lost_records])
        print_to_stderr(
            "warning",
            f"The journal's records {numbers} are lost, so check that the tags are where you expect them. "
            "Since a lost record may have revoked a token, every token is revoked: "
            "`weightsvc token create` makes new ones.",
        )
    if recovered.is_closed and not recovered.tokens:
        say(
            "The registry's server asks for a token, and none is left. "
            "Make one with `weightsvc token create --role admin`."
        )


def _print_unrecorded_manifests(recovered: "Recovered", discard: bool) -> None:
    """Say what became of the manifests that the journal does not mention, or else list them."""
    if recovered.adopted:
        say(f"Adopted {abridge(recovered.adopted)}.")
    elif discard:
        manifests = count_text(len(recovered.strays), "manifest")
        say(f"`weightsvc gc` will free {manifests} that the journal does not mention.")
    elif recovered.strays:
        rows = [
            (manifest.digest[:12], abridge(manifest.variables, 2), json.dumps(manifest.metadata)[:60])
            for manifest in recovered.strays
        ]
        print_table(("MANIFEST", "VARIABLES", "METADATA"), rows)
        say(
            "No version has these manifests. They may be those of lost versions, so gc spares them. "
            "Run this again with --adopt MODEL, or with --discard."
        )
