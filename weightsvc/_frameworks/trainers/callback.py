"""The options of the trainers' callbacks, and their means of stepping into a trainer."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

from weightsvc._base.errors import FormatError
from weightsvc._frameworks.run_saver import RunSaver


class SavingCallback:
    """The base of both callbacks. It can be pickled between runs, as a launcher that spawns ranks needs."""

    # What the framework puts before the names of validation metrics.
    _VALIDATION_PREFIX: ClassVar[str]

    def __init__(
        self,
        target: str,
        *,
        every_epochs: int | None = None,
        every_steps: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        best_tag: str | None = "best",
        metadata: Mapping[str, Any] | None = None,
        resume: bool | str = False,
    ) -> None:
        """Check the options.

        Args:
            target: "model", or "model:tag" to move that tag to each version; a server's URL may come first.
            every_epochs: Save after every so many epochs. Without this and `every_steps`, a version is saved
                after each epoch, and after each evaluation so that it can be the best.
            every_steps: Save after every so many steps of the optimizer. Under either period, a version that
                was not evaluated is followed by one at the next evaluation.
            monitor: The metric that decides which version is the best. By default the
                `metric_for_best_model` of transformers, if it is set. Otherwise the validation loss if the
                best so far has one, and else "loss". That of several sets is the mean of their losses.
            mode: Whether the "min" or the "max" is best, where the metric's name does not say.
            best_tag: The tag of the best version, or None. A run must beat the version that has it, and is
                refused at its start if it cannot be compared with that version.
            metadata: Stored with every version.
            resume: True goes on from the target's tag, or else from its latest version, and starts anew if
                there is none. A ref, such as "run:best", goes on from that version.
        """
        self._saver = RunSaver(
            target,
            every_epochs=every_epochs,
            every_steps=every_steps,
            monitor=monitor,
            mode=mode,
            best_tag=best_tag,
            metadata=metadata,
            validation_prefix=self._VALIDATION_PREFIX,
        )
        if not isinstance(resume, bool | str):
            raise FormatError(
                f"`resume` must be True, False or a ref such as 'run:best', not {resume!r:.80}."
            )
        self._resume = resume


def cannot_save(engine: str) -> FormatError:
    """Return the error for an engine that keeps the state of training in a form of its own."""
    return FormatError(
        f"SaveVersion cannot save a run under {engine}, which partitions the model or the optimizer in a way "
        "of its own. Use DDP or FSDP2, or let the trainer write its own checkpoints and push those."
    )


def unknown_release(owner: Any, difference: str) -> FormatError:
    """Return the error for a release of a trainer's library that SaveVersion cannot step into.

    `owner` is an object of that library, and `difference` says what it does not have or do.
    """
    # The class itself may be the user's, but the last base before `object` is the library's.
    package = type(owner).__mro__[-2].__module__.partition(".")[0]
    release = getattr(sys.modules[package], "__version__", "in this release")
    return FormatError(
        f"SaveVersion does not work with {package} {release}, whose {type(owner).__name__} {difference}. "
        "Install another release of it or a newer weightsvc, or let the trainer write its own checkpoints "
        "and push those."
    )


def require_attributes(owner: Any, names: Iterable[str]) -> None:
    """Raise FormatError unless the object has all these attributes. This evaluates no property."""
    for name in names:
        if not (hasattr(type(owner), name) or name in vars(owner)):
            raise unknown_release(owner, f"has no `{name}`")


@dataclasses.dataclass
class _WrappedMethod:
    original: Callable[..., Any]
    # It is None once it has been taken back.
    wrapper: Callable[..., Any] | None
    # Whether the object itself had the original, and not its class.
    was_attribute: bool

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if self.wrapper is None:
            return self.original(*arguments, **named)
        return self.wrapper(self.original, *arguments, **named)


@contextlib.contextmanager
def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call `wrapper` in place of one object's method, with that method as its first argument.

    Several callbacks may wrap one method, and may leave in any order.
    """
    require_attributes(owner, [method])
    own = _WrappedMethod(getattr(owner, method), wrapper, method in vars(owner))
    setattr(owner, method, own)
    try:
        yield
    finally:
        own.wrapper = None
        while isinstance(outermost := vars(owner).get(method), _WrappedMethod) and outermost.wrapper is None:
            delattr(owner, method)
            if outermost.was_attribute:
                setattr(owner, method, outermost.original)
