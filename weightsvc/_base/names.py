"""Variable names: which are valid, which are reserved, and which one the user may have meant.

A name is a path with slashes, such as "encoder/dense/kernel". Each folder in that path is a scope.
"""

import difflib
import heapq
import re
from collections.abc import Iterable

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_NAME_BYTES

# Control characters, and lone surrogates, which UTF-8 cannot encode.
FORBIDDEN_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# A name is part of a URL, and HTTP clients rewrite URLs that hold these segments.
FORBIDDEN_SEGMENTS = frozenset({"", ".", ".."})

# weightsvc stores its own data beside the weights, as hidden variables in this scope.
RESERVED_SCOPE = ".weightsvc"
# A batch of inputs and the outputs that the model gave for it, which `verify` compares with.
PROBE_SCOPE = f"{RESERVED_SCOPE}/probe"
# A variable with this alias means nothing without its scales. A manifest has no field to say so.
QUANTISED = f"{RESERVED_SCOPE}/quantised"
# A variable of strings with this alias holds the serialised elements of one of TensorFlow's variant tensors.
SERIALISED = f"{RESERVED_SCOPE}/serialised"
# The slots, tables and iterators of a tf.Module, each under the key that a TensorFlow checkpoint gives it.
TENSORFLOW_SCOPE = f"{RESERVED_SCOPE}/tensorflow"
# What a file says about a quantised variable, as SCALES_SCOPE/NAME/scale and the like.
SCALES_SCOPE = f"{RESERVED_SCOPE}/scales"
# The attributes of HDF5's datasets and groups.
ATTRIBUTES_SCOPE = f"{RESERVED_SCOPE}/attributes"
# The settings of a GGUF file that are not metadata, such as its vocabulary.
GGUF_SCOPE = f"{RESERVED_SCOPE}/gguf"
# The shapes, axes and single numbers of an ONNX graph.
CONSTANTS_SCOPE = f"{RESERVED_SCOPE}/constants"
# The class of an optimizer or a scheduler in a nest, as CLASSES_SCOPE/NAME/class.
CLASSES_SCOPE = f"{RESERVED_SCOPE}/classes"
# Within these scopes, a hidden variable lies under the name of the variable or scope that it describes.
_DESCRIBING_SCOPES = (SCALES_SCOPE, ATTRIBUTES_SCOPE, CLASSES_SCOPE)
# JSON with what a nest of dicts and lists holds beside its variables. See _checkpoint/nests.py.
NEST = f"{RESERVED_SCOPE}/nest"
# An empty variable. It says that torch.distributed.checkpoint flattened the nest, and so dropped `_metadata`.
FLATTENED = f"{RESERVED_SCOPE}/flattened"
# Text such as "fp16", if the weights came from a file that `from_pretrained` loads as that `variant`.
WEIGHTS_VARIANT = f"{RESERVED_SCOPE}/weights_variant"
# A version's files, each as a vector of bytes.
VERSION_FILES_SCOPE = f"{RESERVED_SCOPE}/files"
KERAS_SCOPE = f"{RESERVED_SCOPE}/keras"
# The other members of a .keras archive. Its assets, such as vocabularies, decide what the model computes.
FILES_SCOPE = f"{KERAS_SCOPE}/files"
ASSETS_SCOPE = f"{FILES_SCOPE}/assets"
# JSON in which `save` lists a model's lookup layers, with their vocabularies and bin boundaries.
LOOKUPS = f"{KERAS_SCOPE}/lookups"
# The JSON from which Keras rebuilds a model.
MODEL_CONFIG = f"{KERAS_SCOPE}/model_config"
TF_KERAS_CONFIG = f"{KERAS_SCOPE}/tf_keras_config"
SAVED_MODEL_METADATA = f"{KERAS_SCOPE}/saved_model_metadata"
# JSON with what an HDF5 file of Keras holds beside its datasets.
KERAS_LAYOUT = f"{KERAS_SCOPE}/h5_layout"

_SUGGESTIONS = 3
_SHORTLIST = 200
_MAX_TRIGRAMS = 16


def name_fault(name: str) -> str | None:
    """Return why `name` cannot name a variable, or None if it can."""
    if FORBIDDEN_CHARACTER.search(name):
        return "it holds a control character or is not valid Unicode"
    if not FORBIDDEN_SEGMENTS.isdisjoint(name.split("/")):
        return "it has an empty, '.' or '..' segment"
    if len(name.encode()) > MAX_NAME_BYTES:
        return f"it is longer than {MAX_NAME_BYTES} bytes"
    return None


def check_name(name: object) -> str:
    """Return `name`, or raise FormatError if it cannot name a variable."""
    if not isinstance(name, str):
        raise FormatError(f"A variable name must be a string, not {type(name).__name__} {name!r}.")
    if fault := name_fault(name):
        raise FormatError(f"{name[:200]!r} cannot name a variable: {fault}.")
    return name


def check_unreserved(name: str) -> str:
    """Return `name`, or raise FormatError if it lies in the reserved scope."""
    if relative_to(name, RESERVED_SCOPE):
        raise FormatError(f"Cannot save {name!r}: the scope {RESERVED_SCOPE!r} is reserved.")
    return name


def join(scope: str, name: str) -> str:
    """Return `name` within `scope`. Either may be empty."""
    return f"{scope}/{name}" if scope and name else scope or name


def relative_to(name: str, scope: str) -> str | None:
    """Return `name` without `scope`, or None if it does not lie under that scope."""
    if not scope:
        return name
    return name[len(scope) + 1 :] if name.startswith(scope + "/") else None


def hidden_relative_to(name: str, scope: str) -> str | None:
    """Return a hidden variable's name as `scope` sees it, or None if it does not belong to that scope.

    A scope keeps the scales and the attributes of its variables, although those lie in the reserved scope.
    """
    for describing in _DESCRIBING_SCOPES:
        if rest := relative_to(name, join(describing, scope)):
            return join(describing, rest)
    return relative_to(name, scope)


def scopes_of(names: Iterable[str]) -> set[str]:
    """Return every scope that holds one of the names, at any depth."""
    scopes: set[str] = set()
    for name in names:
        scope = name.rpartition("/")[0]
        while scope and scope not in scopes:
            scopes.add(scope)
            scope = scope.rpartition("/")[0]
    return scopes


def near_matches(wanted: str, candidates: Iterable[str]) -> list[str]:
    """Return the few candidates that the user most likely meant."""
    wanted = wanted[:MAX_NAME_BYTES]
    step = 1 + len(wanted) // _MAX_TRIGRAMS
    trigrams = {wanted[start : start + 3] for start in range(0, len(wanted), step)}

    def rough_score(candidate: str) -> tuple[int, int]:
        return sum(trigram in candidate for trigram in trigrams), -abs(len(candidate) - len(wanted))

    # difflib is too slow for every name of a large checkpoint, so shared trigrams pick a shortlist.
    shortlist = heapq.nlargest(_SHORTLIST, candidates, key=rough_score)
    in_other_scope = [c for c in shortlist if c.endswith("/" + wanted) or wanted.endswith("/" + c)]
    similar = difflib.get_close_matches(wanted, shortlist, _SUGGESTIONS)
    return list(dict.fromkeys(in_other_scope + similar))[:_SUGGESTIONS]


def suggest(wanted: str, candidates: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers near matches or else shows what exists."""
    known = list(candidates)
    if matches := near_matches(wanted, known):
        return f" Did you mean {' or '.join(map(repr, matches))}?"
    return f" It has {abridge(known)}." if known else ""


def abridge(names: list[str], shown: int = 5) -> str:
    """Return the first few names, quoted, and how many more there are."""
    listed = ", ".join(map(repr, names[:shown]))
    return f"{listed} and {len(names) - shown} more" if len(names) > shown else listed


def snake_case(class_name: str) -> str:
    """Return a class's name as Keras names its layers: "Conv2DTranspose" becomes "conv2d_transpose"."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
