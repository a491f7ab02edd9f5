"""Which sources TensorFlow reads by itself, and which weightsvc opens."""

import importlib.util
from pathlib import Path
from typing import Any

import tensorflow as tf

from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._formats.table import FORMATS
from weightsvc._io.urls import OBJECT_STORES, SCHEMES, scheme_of
from weightsvc._registry.refs import is_ref_url

# RestoreV2 takes only a prefix: no directory, no index and no file of another format.
_NO_PREFIX = (
    *("/", ".index", ".json", ".zip"),
    *(suffix for row in FORMATS for suffix in row.suffixes if suffix != ".ckpt"),
)


def only_tensorflow_reads(source: Any) -> bool:
    if isinstance(source, str):
        return scheme_of(source) not in (None, *SCHEMES)
    return not isinstance(source, Checkpoint | Path)


def goes_to_restore_op(source: Any) -> bool:
    """A graph may run in another process, or where only TensorFlow has the credentials."""
    if isinstance(source, str) and "://" not in source:
        return False
    if not isinstance(source, str) or (scheme := scheme_of(source)) not in OBJECT_STORES:
        return only_tensorflow_reads(source)
    if source.lower().endswith(_NO_PREFIX) or scheme not in ("gs", *tf.io.gfile.get_registered_schemes()):
        return False
    return not (tf.compat.v1.executing_eagerly_outside_functions() and importlib.util.find_spec("obstore"))


def may_hold_a_secret(source: str) -> bool:
    if not scheme_of(source) or is_ref_url(source):
        return False
    # On the Hub, an @ after the owner starts a revision.
    rest = source.partition("://")[2]
    return "?" in rest or "@" in (rest.partition("/")[0] if scheme_of(source) == "hf" else rest)
