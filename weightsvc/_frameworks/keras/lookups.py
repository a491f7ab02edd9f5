"""Checking the vocabularies and bin boundaries of Keras's lookup layers against those of a source.

They are no variables and are not restored, but the weights after them were trained for them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from weightsvc._base.names import abridge
from weightsvc._checkpoint.checkpoint import Checkpoint, assets_of, label_of, origin_of, whole_of
from weightsvc._formats.tensorflow.object_graph import OBJECT_GRAPH_KEY
from weightsvc._frameworks.keras.configs import configs_in, mappings_in
from weightsvc._frameworks.keras.kinds import derives_from
from weightsvc._restore.resize import Resize, new_tokens_of

# The two kinds of lookup, by their keys in a layer's config.
_VOCABULARY = "vocabulary"
_BOUNDARIES = "bin_boundaries"


class _Lookup(NamedTuple):
    kind: str
    # The lists of tokens or boundaries, as text, that a source may have stored for it.
    spellings: list[list[str]]


def other_lookups(
    layers: Iterable[tuple[str, Any]], sources: Sequence[Checkpoint], resizes: Iterable[Resize | None]
) -> Iterator[str]:
    """Yield warnings about the layers whose vocabulary or boundaries differ from the sources', or may.

    Stored ones lie under Keras's own paths and not under names, so a layer passes if a source has its list
    anywhere. It also passes if `resize` moves the weights to its vocabulary.
    """
    live = []
    for scope, layer in layers:
        if lookup := _lookup_of(layer):
            live.append((scope, layer, lookup))
    if not live:
        return
    wholes = [whole_of(source) for source in sources]
    stored = [found for source in wholes for found in _lists_stored_in(source)]
    resized_to = list(filter(None, map(new_tokens_of, resizes)))
    differing, unknown = [], []
    for scope, layer, lookup in live:
        candidates = [values for kind, values in stored if kind == lookup.kind]
        if any(values in lookup.spellings for values in candidates + resized_to):
            continue
        if candidates:
            differing.append(scope)
        elif lookup.kind == _VOCABULARY and any(_cannot_hold_vocabulary(source, layer) for source in wholes):
            unknown.append(scope)
    label = " and ".join(map(label_of, sources))
    if differing:
        yield (
            f"The vocabulary or bin boundaries of {abridge(differing)} are not among those of {label}, and "
            "only variables are restored. Give those layers the stored ones, pass a Vocabulary in `resize`, "
            "or use weightsvc.load_model."
        )
    if unknown:
        yield (
            f"{label} holds no vocabulary, so that of {abridge(unknown)} is neither restored nor checked. It "
            "must be the one that the weights were trained with."
        )


def _cannot_hold_vocabulary(source: Checkpoint, layer: Any) -> bool:
    """Tell whether the source was written from a model with such a layer, but in a format that omits it."""
    was_adapted = getattr(layer, "input_vocabulary", None) is None
    return OBJECT_GRAPH_KEY in source or (was_adapted and (origin_of(source) or "").startswith("keras"))


def _lookup_of(layer: Any) -> _Lookup | None:
    if derives_from(layer, "IndexLookup"):
        # A config may or may not list the mask and the unknown token.
        vocabularies = [layer.get_vocabulary(with_special_tokens) for with_special_tokens in (True, False)]
        return _Lookup(_VOCABULARY, [list(map(str, tokens)) for tokens in vocabularies])
    if derives_from(layer, "Discretization"):
        return _Lookup(_BOUNDARIES, [list(map(str, layer.get_config()[_BOUNDARIES] or []))])
    return None


def _lists_stored_in(source: Checkpoint) -> Iterator[tuple[str, list[str]]]:
    """Yield the kind and the items of each vocabulary and each list of boundaries in a source."""
    for name, asset in assets_of(source).items():
        if name.endswith("/vocabulary.txt"):
            yield _VOCABULARY, asset[...].item().decode(errors="replace").split("\n")
    for config in mappings_in(configs_in(source)):
        for kind in (_VOCABULARY, _BOUNDARIES):
            values = config.get(kind)
            # Keras wraps an array or a tuple in a config of its own.
            if isinstance(values, dict) and isinstance(values.get("config"), dict):
                values = values["config"].get("value")
            if isinstance(values, list):
                yield kind, list(map(str, values))
