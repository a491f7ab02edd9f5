"""What a framework implements, so that its models can be restored, saved and verified."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import Values
from weightsvc._checkpoint.reader import Entry
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.plan import Options, Plan
from weightsvc._restore.scopes import ScopeRule
from weightsvc._restore.verify import LayerCheck

NO_BATCH = (
    "A batch can be run only through a Keras model. For other weights, pass `probe` as a mapping from layer "
    "names to (inputs, outputs)."
)


@dataclass(frozen=True)
class Extras:
    """What `save` stores beside a model's variables."""

    # Where the framework's own files would have each variable, and the format of those files.
    keys: Mapping[LiveVariable, str] = field(default_factory=dict)
    origin: str | None = None
    # Further names that find each variable.
    aliases: Mapping[LiveVariable, tuple[str, ...]] = field(default_factory=dict)
    # State that is not listed, such as a config or an optimizer's.
    hidden: Mapping[Entry, Values] = field(default_factory=dict)


class Carried(NamedTuple):
    """State that is no variable of the model. It is read with them, and assigned after them."""

    stored: Sequence[Variable]
    assign: Callable[[list[Array]], object]


class NoValuesError(MismatchError):
    """From `Framework.read`. Its message is a clause, such as "it is on the meta device"."""


class Team(ABC):
    """The processes over which a model is sharded. Each calls every method, in the same order."""

    rank: int

    @abstractmethod
    def exchange(self, message: Any) -> list[Any]:
        """Return the message of each member, by rank."""

    @abstractmethod
    def collect(self, message: Any) -> list[Any]:
        """The same for the first member. The others get an empty list."""


class Framework(ABC):
    # Whether `assign` changes the object that it is given.
    is_in_place = True

    @abstractmethod
    def claims(self, what: object) -> bool:
        """Tell whether the object is a model of this framework, or a collection of its variables."""

    @abstractmethod
    def walk(self, what: Any) -> LiveModel:
        """Name the variables of an object that it claims. Read no values."""

    @abstractmethod
    def read(self, shard: Any) -> Array:
        """Return the value of one of a LiveVariable's shards. Later training must not change the array."""

    @abstractmethod
    def assign(self, what: Any, model: LiveModel, values: Sequence[tuple[Any, Array]]) -> Any:
        """Give each shard its array, which it may keep but not change. Return the object that holds them."""

    def hand_over(self, what: Any, model: LiveModel, values: Sequence[tuple[Any, Array]]) -> Any:
        """Like `assign`, for arrays that the caller gives up. Several shards may still be given one."""
        return self.assign(what, model, values)

    def holder_of(self, variable: LiveVariable) -> object:
        """Return the object by which the variable's source is remembered. It is referred to weakly."""
        return variable.first_shard

    def team_for(self, what: Any) -> Team | None:
        """Return the processes that must save it together, if it takes several."""
        return None

    def extras(self, what: Any, model: LiveModel) -> Extras:
        """Return what else to save."""
        return Extras()

    def makers_in(self, what: Any, model: LiveModel) -> Iterable[object]:
        """Return its layers and modules. An initializer may know those, and not the variable."""
        return ()

    def pair(self, what: Any, model: LiveModel, rule: ScopeRule) -> Pairing:
        """Say where the framework's own loader would find each variable, if that is not by its name."""
        return Pairing()

    def review(self, what: Any, plan: Plan, rule: ScopeRule, pairing: Pairing) -> None:
        """Amend a plan by what only the framework knows, before strict mode judges it."""
        return

    def other_state(self, what: Any, plan: Plan, rule: ScopeRule, options: Options) -> Iterable[Carried]:
        """Return what to restore beside the variables. Add to the plan's warnings what cannot be."""
        return ()

    def optimizer_state(self, what: Any, plan: Plan, rule: ScopeRule) -> Carried:
        """Return what `optimizer=True` restores."""
        raise FormatError(
            f"optimizer=True takes a compiled Keras model, not a {type(what).__name__}. An optimizer that a "
            "tf.Module, a tf.train.Checkpoint or a pytree holds is restored without it."
        )

    def makes_graphs(self, what: Any) -> bool:
        """Tell whether `replay_probe` also runs each layer as a graph."""
        return True

    def record_probe(self, what: Any, batch: Any) -> dict[str, Any]:
        """Run a batch, and return the hidden variables from which `replay_probe` works."""
        raise FormatError(NO_BATCH)

    def replay_probe(
        self, what: Any, checkpoint: Checkpoint, tolerance: float | None
    ) -> dict[str, LayerCheck]:
        """Run each layer on its recorded inputs, and compare it with its recorded outputs."""
        raise FormatError(
            f"`verify` takes a Keras model or layer, then the source, not a {type(what).__name__}."
        )
