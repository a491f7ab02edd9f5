"""The keyword arguments of `restore` and `restore_tree`, as the one record in which they are passed on."""

from collections.abc import Mapping
from typing import NamedTuple

from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._restore.layouts import Layouts
from weightsvc._restore.resize import Resize


class RestoreOptions(NamedTuple):
    """`weightsvc.restore` explains each field."""

    strict: bool = True
    layouts: Layouts = None
    cast: bool = False
    dry_run: bool = False
    resize: Mapping[str, Resize] | None = None
    optimizer: bool | None = None
    since: Checkpoint | None = None


DEFAULTS = RestoreOptions()
WITHOUT_OPTIMIZER = RestoreOptions(optimizer=False)
