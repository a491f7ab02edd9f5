"""`open` and `diff`, which take any source."""

from collections.abc import Mapping

from weightsvc import _sources
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.diff import Diff, diff_checkpoints


def open(source: _sources.Source) -> Checkpoint:
    """Open a checkpoint by its path or URL, a version by its ref, or a mapping of arrays.

    A path that exists wins over a ref. A URL starts with hf://, s3://, gs://, az:// or http(s)://. A mapping
    may be nested, and is named as `save` would name it.
    """
    if not isinstance(source, Mapping):
        return _sources.open(source)
    # This is imported only now, so that programs that read only files and versions start sooner.
    from weightsvc._frameworks.capture import open_source

    return open_source(source)


def diff(a: _sources.Source, b: _sources.Source, *, overall: bool = False) -> Diff:
    """Compare the variables of two sources. Between versions, equal chunks are not read.

    With `overall`, each change also has `norm(new - old) / norm(old)`, and `ranking` orders the scopes by
    that. It reads the outermost scopes that changed, whole.
    """
    with open(a) as old, open(b) as new:
        return diff_checkpoints(old, new, overall=overall)
