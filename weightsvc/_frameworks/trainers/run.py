"""One training run of a PyTorch trainer, on one rank or on several.

A version is a nest. It has the model under "model", whatever else the trainer keeps, and under "ranks" a list
of what differs between the processes, such as their generators.

Every rank makes the same calls, on the training thread. Of a model that each rank has whole, rank 0 uploads
its copy. Of a sharded one each rank uploads its own shards, and the uploading threads talk through a process
group of their own, so that they never come between the collectives of training.
"""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from weightsvc import _sources
from weightsvc._base.errors import FormatError, MismatchError, NotFoundError
from weightsvc._base.names import NEST, join
from weightsvc._checkpoint.attachments import stored_name
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    hidden_variables,
    label_of,
    origin_of,
    standalone_entry,
    with_sources,
)
from weightsvc._checkpoint.memory import entries_for, with_entries
from weightsvc._checkpoint.nests import Foreign, nest_entries, nest_of, read_nest
from weightsvc._frameworks.capture import capture
from weightsvc._frameworks.plain_values import take_apart
from weightsvc._frameworks.run_saver import RunSaver
from weightsvc._frameworks.torch.framework import FRAMEWORK
from weightsvc._frameworks.torch.tensors import value_of
from weightsvc._registry.refs import LATEST
from weightsvc._restore.framework import ProcessGroup
from weightsvc._restore.model import sources_behind
from weightsvc._restore.ranks import fail_together

MODEL = "model"
RANKS = "ranks"
# The key under which a rank keeps the states of its generators, by the moments at which they were noted.
GENERATORS = "generators"
_IS_EVALUATED = "is_evaluated"

_Result = TypeVar("_Result")


class State(NamedTuple):
    """What a version is made of."""

    # The model and the optimizers. These are stored as by `weightsvc.save`, and may be sharded.
    large: dict[str, Any]
    # The rest that all ranks share. Only its arrays become variables.
    plain: dict[str, Any]
    # What is this rank's alone.
    own: dict[str, Any]
    # Whether these weights were evaluated.
    is_evaluated: bool
    # A further key of the nest, under which the framework's own loader looks for the model.
    model_alias: str | None = None


def all_ranks(group: Any = None) -> ProcessGroup | None:
    """Return the ranks of torch.distributed, or None if this process trains alone."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    from weightsvc._frameworks.torch.distributed import AllRanks

    return AllRanks(group)


class Run:
    """Saves the versions of one run. Call `save` whenever one is due, and then `end`."""

    def __init__(
        self, saver: RunSaver, model: Any, resumed: Checkpoint | None, *, may_have_validation: bool
    ) -> None:
        self._saver = saver
        self._model = model
        self._ranks = all_ranks()
        self.is_first_rank = self._ranks is None or self._ranks.rank == 0
        # The files that go into the model's folder, by their paths in it.
        self.files: dict[str, bytes] = {}
        self._is_latest_evaluated = resumed is None or nest_of(resumed, _IS_EVALUATED) is not False
        # A run that has ended by an exception may have left an upload behind.
        self.together(saver.finish_upload)
        self.together(lambda: saver.begin(may_have_validation=may_have_validation, resumed=resumed))
        self._uploaders = dist.new_group(backend="gloo") if FRAMEWORK.process_group(model) else None

    def together(self, work: Callable[[], _Result]) -> _Result:
        """Do `work` on every rank. If it raises on one, raise on all."""
        return fail_together(self._ranks, "save", work)

    def is_evaluation_due(self) -> bool:
        """Tell whether an evaluation at this step makes a version due."""
        return self._saver.is_evaluation_due(is_latest_evaluated=self._is_latest_evaluated)

    def save(self, state: State, metrics: Mapping[str, Any], *, epoch: int, step: int) -> None:
        """Copy the state, and start to upload the copy once the previous upload has ended."""
        self.together(self._saver.finish_upload)
        of_ranks = self._ranks.gather(state.own) if self._ranks else [state.own]
        snapshot = self.together(lambda: self._snapshot(state, of_ranks))
        sharded_over = None if self._uploaders is None else all_ranks(self._uploaders)

        def start() -> None:
            if snapshot is not None:
                self._saver.save(lambda: snapshot, metrics, epoch=epoch, step=step, sharded_over=sharded_over)

        self.together(start)
        self._is_latest_evaluated = state.is_evaluated

    def require_monitor(self, metrics: Mapping[str, Any]) -> None:
        """Raise if the monitored metric is not among these, which are all that the run has."""
        self.together(lambda: self._saver.require_monitor(metrics) if self.is_first_rank else None)

    def raise_if_failed(self) -> None:
        """Raise the error of a failed upload. Several ranks raise it together, at the next save."""
        if self._ranks is None:
            self._saver.raise_if_failed()

    def end(self) -> None:
        """Wait for the last upload, and raise its error on every rank."""
        self.together(self._saver.end)
        if self._uploaders is not None:
            dist.destroy_process_group(self._uploaders)

    def _snapshot(self, state: State, of_ranks: list[Any]) -> Checkpoint | None:
        """Return a copy of what this rank uploads, if it uploads anything."""
        is_sharded = self._uploaders is not None
        if not self.is_first_rank:
            return capture(state.large, may_lack_shards=True) if is_sharded else None
        values_of_run = {**state.plain, _IS_EVALUATED: state.is_evaluated, RANKS: of_ranks}
        plain, arrays = take_apart(values_of_run, "", _refuse)
        large = capture(state.large, may_lack_shards=is_sharded)
        nest = nest_of(large) | plain
        if state.model_alias:
            nest[state.model_alias] = nest[MODEL]
        variables = [*large.values(), *hidden_variables(large)]
        values = {standalone_entry(each): each for each in variables if each.name != NEST}
        copies = entries_for({name: _copy_of(array) for name, array in arrays.items()})
        files = entries_for(_as_files_of_the_model(self.files), hidden=True)
        snapshot = with_entries(large, {**values, **copies, **files, **nest_entries(nest)}, origin_of(large))
        return with_sources(snapshot, sources_behind(self._model.modules()))


def _as_files_of_the_model(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the hidden variables that give these files to the model's scope, and to the whole version."""
    variables = {}
    for path, content in files.items():
        for name in (join(MODEL, stored_name(path)), stored_name(join(MODEL, path))):
            variables[name] = np.frombuffer(content, np.uint8)
    return variables


def require_plain(values: Mapping[str, Any]) -> None:
    """Raise FormatError if there is an object among the values that no version can hold."""
    take_apart(values, "", _refuse)


def _refuse(value: Any, name: str) -> Foreign:
    """Raise for an object, unless it only marks the place of one that was left out."""
    if isinstance(value, Foreign):
        return value
    raise FormatError(
        f"SaveVersion cannot save {name!r}: it is a {type(value).__name__}, which only its own code could "
        "rebuild. Keep the state of training in arrays, numbers, text, lists and dicts."
    )


def _copy_of(array: Any) -> Any:
    return value_of(array) if isinstance(array, torch.Tensor) else copy.copy(array)


@contextlib.contextmanager
def version_to_resume(saver: RunSaver, resume: bool | str, needed_key: str) -> Iterator[Checkpoint | None]:
    """Open the version that the option `resume` names, the same on every rank, or yield None to start anew.

    `needed_key` is a key of the nest that only the versions of this trainer have.
    """
    if not resume:
        yield None
        return
    ranks = all_ranks()
    with contextlib.ExitStack() as closing:

        def open_version() -> Checkpoint | None:
            if isinstance(resume, str):
                return closing.enter_context(_sources.open(resume))
            model = saver.target.model
            try:
                number = saver.backend.resolve(model, saver.target.selector or LATEST).number
            except NotFoundError:
                return None
            return closing.enter_context(saver.backend.open_version(model, str(number)))

        version = fail_together(ranks, "resume", open_version)
        if ranks and len(set(ranks.all_gather(None if version is None else version.digest))) > 1:
            raise MismatchError(
                "The ranks have found different versions to resume from. Give them all the same registry, "
                "and let no other run save to this model while they start."
            )
        if version is not None:
            _require_training_state(version, needed_key)
        yield version


def _require_training_state(version: Checkpoint, needed_key: str) -> None:
    nest = nest_of(version)
    if not (isinstance(nest, dict) and {needed_key, RANKS} <= nest.keys()):
        raise MismatchError(
            f"Cannot resume from {label_of(version)}: it lacks the state that this trainer's SaveVersion "
            "saves. If it is a model's folder, resume from the version itself, or pull that to a .pt file. "
            "To start from its weights, call `weightsvc.restore` on the model, and save to another name or "
            "tag."
        )


def read_shared(version: Checkpoint, *, without: Collection[str]) -> dict[str, Any]:
    """Read what all ranks share of a version, apart from these keys of its nest."""
    nest = {key: value for key, value in nest_of(version).items() if key not in (*without, RANKS)}
    return dict(read_nest(nest, version))


def read_own(version: Checkpoint) -> dict[str, Any]:
    """Read what this rank alone saved.

    A rank that the saved run lacked gets that of another, less the generators, so that no two draw alike.
    """
    ranks = all_ranks()
    rank, of_ranks = ranks.rank if ranks else 0, nest_of(version, RANKS)
    own = dict(read_nest(of_ranks[rank % len(of_ranks)], version))
    if rank >= len(of_ranks):
        own[GENERATORS] = {}
    return own
