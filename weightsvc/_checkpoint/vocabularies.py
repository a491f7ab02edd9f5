"""Which of a Keras model's vocabularies belong to a scope. They are stored by Keras's paths, not by names."""

import json
from collections.abc import Mapping

from weightsvc._base.names import ASSETS_SCOPE, KERAS_LAYOUT, LOOKUPS, scopes_of
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, assets_of, scope_of, whole_of


def vocabularies_within(view: Checkpoint) -> list[Variable]:
    """Return the assets of the whole checkpoint that may belong to a layer within the view's scope."""
    whole, scope = whole_of(view), scope_of(view)
    assets = assets_of(whole)
    if assets and KERAS_LAYOUT in whole:
        names = json.loads(whole[KERAS_LAYOUT][...].item()).get("layers", {})
        return [asset for name, asset in assets.items() if _may_lie_within(_layer_of(name, names), scope)]
    # The assets of tf-keras are only numbered, so any of them may belong to any of the model's lookups.
    if assets and LOOKUPS in whole:
        lookups = json.loads(whole[LOOKUPS][...].item())
        if not any(_may_lie_within(lookup["scope"], scope) for lookup in lookups):
            return []
    return list(assets.values())


def _layer_of(asset: str, names_by_path: Mapping[str, str | None]) -> str | None:
    """Return the scope of an asset's layer, or None if a layer on the way to it has no name in the file."""
    paths = sorted(scopes_of([asset.removeprefix(f"{ASSETS_SCOPE}/")]))
    names = [names_by_path[path] for path in paths if path in names_by_path]
    if not (names and all(names)):
        return None
    return "/".join(map(str, names))


def _may_lie_within(layer: str | None, scope: str) -> bool:
    return layer is None or f"{layer}/".startswith(f"{scope}/")
