"""What a source tells of the order in which a Keras model had its layers."""

import re
from collections import defaultdict
from collections.abc import Mapping

from weightsvc._base.names import KERAS_LAYOUT
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, whole_of
from weightsvc._frameworks.keras.configs import configs_in, json_in, mappings_in

# A layer's position in a stored key. Keras counts within each class, as in "layers/dense_1/vars/0".
_POSITION_IN_KERAS = re.compile(r"\blayers/(?P<kind>[a-z]\w*?)(_(?P<number>\d+))?(?=/(.*/)?vars/)")
_POSITION_IN_TENSORFLOW = re.compile(
    r"\b(?P<kind>layer_with_weights-|_layers/|_operations/)(?P<number>\d+)(?=/.*\.ATTRIBUTES/)"
)


class StoredOrder:
    """The order of a source's layers, as far as its keys, its config and its layout show it."""

    def __init__(self, source: Checkpoint) -> None:
        whole = whole_of(source)
        listings = [json_in(whole, KERAS_LAYOUT).get("layer_names", [])]
        for config in mappings_in(configs_in(whole)):
            entries = config.get("layers")
            if isinstance(entries, list):
                configs = [entry.get("config") for entry in entries if isinstance(entry, dict)]
                listings.append([each.get("name") for each in configs if isinstance(each, dict)])
        # For each stored model, the positions of its layers by their names.
        self._listings = [{str(name): place for place, name in enumerate(names)} for names in listings]

    def moved_among(self, siblings: Mapping[str, Variable], stored_names: Mapping[str, str]) -> set[str]:
        """Return the names of the siblings that the source has in another order.

        Args:
            siblings: The layers of one live model in their order, each with a stored variable that it gets.
            stored_names: What the source calls those that it does not call the same.
        """
        names = {name: stored_names.get(name, name) for name in siblings}
        return _moved_by_keys(siblings) | self._moved_by_listing(names)

    def _moved_by_listing(self, stored_names: Mapping[str, str]) -> set[str]:
        """Go by the stored model that has most of the names. If several have, the most alike counts."""
        candidates = []
        for listing in self._listings:
            positions = {name: listing[stored] for name, stored in stored_names.items() if stored in listing}
            candidates.append((len(positions), _out_of_order(positions)))
        most = max(count for count, _ in candidates)
        return min((moved for count, moved in candidates if count == most), key=len)


def _moved_by_keys(siblings: Mapping[str, Variable]) -> set[str]:
    # For each list that the keys lead through, the positions of the siblings in it.
    lists: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for name, stored in siblings.items():
        for found in (
            *_POSITION_IN_KERAS.finditer(stored.key),
            *_POSITION_IN_TENSORFLOW.finditer(stored.key),
        ):
            lists[stored.key[: found.start()], found["kind"]][name] = int(found["number"] or 0)
    return {name for positions in lists.values() for name in _out_of_order(positions)}


def _out_of_order(positions: Mapping[str, int]) -> set[str]:
    in_order = sorted(positions, key=positions.__getitem__)
    return {name for name, expected in zip(positions, in_order, strict=True) if name != expected}
