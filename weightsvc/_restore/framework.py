"""What a framework implements, so that its models can be restored, saved and verified."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import Fetch, Values
from weightsvc._checkpoint.reader import Entry
from weightsvc._checkpoint.remote import RemoteArray
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Conventions
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.verify import LayerCheck

NO_BATCH = (
    "A batch can be run only through a Keras model. For other weights, pass `probe` as a mapping from layer "
    "names to (inputs, outputs)."
)

# Shards of live variables, each with the array that it is to hold.
Assignments = Sequence[tuple[Any, Array]]


class NoValuesError(MismatchError):
    """Raised by `Framework.read`. Its message is a clause, such as "it is on the meta device"."""


@dataclass(frozen=True)
class Extras:
    """What `save` stores beside the values of a model's variables."""

    # Where the framework's own files would have each variable, and the format of those files.
    keys: Mapping[LiveVariable, str] = field(default_factory=dict)
    origin: str | None = None
    # Further names that find each variable.
    aliases: Mapping[LiveVariable, tuple[str, ...]] = field(default_factory=dict)
    # State that is not listed among the variables, such as a config or an optimizer's slots.
    hidden: Mapping[Entry, Values] = field(default_factory=dict)


class StateToAssign(NamedTuple):
    """State that is no variable of the model. It is read with the variables, and assigned after them."""

    stored: Sequence[Variable]
    # Takes an array for each of `stored`.
    assign: Callable[[list[Array]], object]
    # The live variable for each of `stored`, if they exist already. With `since`, their values save reading.
    present: Sequence[Any] = ()
    # Whether only `assign` can tell that the state does not fit. It then raises, having changed nothing, and
    # so is called before the variables are assigned.
    may_refuse: bool = False
    # For state that lies in other processes: sends it there, and returns what `assign` takes for the arrays.
    read: Callable[[], list[Any]] | None = None


class OtherState(NamedTuple):
    """What a restore will do beside assigning variables, and what the user is told of it."""

    to_assign: Sequence[StateToAssign] = ()
    warnings: Sequence[str] = ()
    # Lines for the printed report.
    notes: Sequence[str] = ()
    # The scopes of the model whose state cannot be restored, each with why. A strict restore refuses.
    missing: Sequence[tuple[str, str]] = ()

    def joined(self, other: "OtherState") -> "OtherState":
        """Return all that this one and another will do and tell."""
        return OtherState._make([*ours, *theirs] for ours, theirs in zip(self, other, strict=True))


class ProcessGroup(ABC):
    """The processes over which a model is sharded. Each of them calls every method, in the same order."""

    rank: int

    @abstractmethod
    def all_gather(self, message: Any) -> list[Any]:
        """Return the message of each process, by rank."""

    def gather(self, message: Any) -> list[Any]:
        """Return the message of each process to rank 0, and an empty list to the others."""
        messages = self.all_gather(message)
        return messages if self.rank == 0 else []

    def meet_to_save(self, target: str, variables: Iterable[Any], save: Callable[[], int]) -> int:
        """Call `save`, which stores these live variables, and return the version's number.

        A group that may go ahead without a process gives that one the outcome instead.
        """
        return save()


class Framework(ABC):
    """In every method, `what` is the user's object, and `model` is what `walk` returned for it."""

    # Whether `assign` changes the object that it is given. Otherwise it returns a new one.
    is_in_place = True

    @abstractmethod
    def claims(self, what: object) -> bool:
        """Tell whether the object is a model of this framework, or a collection of its variables."""

    @abstractmethod
    def walk(self, what: Any) -> LiveModel:
        """Name the variables of an object that this framework claims, without reading their values."""

    def local_shards(self, variable: LiveVariable) -> Mapping[Box, Any]:
        """Return what `read` and `assign` take for each box of a variable that this process holds."""
        return variable.shards

    @abstractmethod
    def read(self, shard: Any) -> Array:
        """Return the value of one of a LiveVariable's shards. Later training must not change the array."""

    def view(self, shard: Any) -> Array | Fetch:
        """Do what `read` does, for a caller that is done before training goes on and so needs no copy."""
        return self.read(shard)

    def remote(self, shard: Any) -> RemoteArray | None:
        """Return what stands in for a shard's array if that lies in another process, and otherwise None."""
        return None

    @abstractmethod
    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        """Give each shard its array, which it may keep but not change. Return the object that holds them."""

    def check_values(self, model: LiveModel, values: Assignments) -> None:
        """Raise if the shards cannot take these arrays. It is called before `hand_over` changes any model."""
        return

    def hand_over(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        """Assign arrays that the caller gives up, so that no copy is needed. Several shards may share one."""
        return self.assign(what, model, values)

    def way_back(self, what: Any, model: LiveModel) -> Callable[[], AbstractContextManager[object]] | None:
        """Return None unless assigning runs the model's own code, which may fail.

        Otherwise return what makes a context that, after an error, puts the model back as it was.
        """
        return None

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        """Return the rules by which the model's variables are found in a source."""
        return Conventions(model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        """Return what to restore beside the variables, or raise if the plan cannot be executed.

        Like all planning, this changes nothing.
        """
        return OtherState()

    def plan_optimizer(self, what: Any, plan: Plan) -> list[StateToAssign]:
        """Return what `optimizer=True` restores. Like all planning, this changes nothing."""
        raise FormatError(
            f"optimizer=True takes a compiled Keras model, not a {type(what).__name__}. An optimizer that a "
            "tf.Module, a tf.train.Checkpoint or a pytree holds is restored without it."
        )

    def source_bearer(self, variable: LiveVariable) -> object:
        """Return the live object for which a variable's source is remembered. It is referred to weakly."""
        return variable.first_shard

    def layers_in(self, what: Any, model: LiveModel) -> Iterable[object]:
        """Return the layers and modules for which an initializer may have remembered a source."""
        return ()

    def names_contents(self, container: Any) -> bool:
        """Tell whether `save` must leave it to `walk` to name what a mapping, list or tuple holds.

        Otherwise the names are the keys and positions, as for a nest of NumPy's arrays.
        """
        return False

    def process_group(self, what: Any) -> ProcessGroup | None:
        """Return the processes that must save the object together, if it takes several."""
        return None

    def restoring_group(self, what: Any) -> ProcessGroup | None:
        """Return the processes that restore the object together: from one version, and all or none."""
        return None

    def as_saved(self, what: Any, model: LiveModel) -> LiveModel:
        """Return the model with the variables that `save` stores, if its library's files have others."""
        return model

    def extras(self, what: Any, model: LiveModel) -> Extras:
        """Return what to save beside the values of the variables."""
        return Extras()

    def makes_graphs(self, what: Any) -> bool:
        """Tell whether `replay_probe` also runs each layer as a graph."""
        return True

    def record_probe(self, what: Any, batch: Any) -> dict[str, Any]:
        """Run a batch, and return the hidden variables from which `replay_probe` works."""
        raise FormatError(NO_BATCH)

    def replay_probe(
        self, what: Any, checkpoint: Checkpoint, tolerance: float | None
    ) -> dict[str, LayerCheck]:
        """Run each layer on its recorded inputs, and compare the results with its recorded outputs."""
        raise not_verifiable(what)


def not_verifiable(what: object) -> FormatError:
    return FormatError(
        f"`verify` takes a Keras model or layer, then the source, not a {type(what).__name__}."
    )
