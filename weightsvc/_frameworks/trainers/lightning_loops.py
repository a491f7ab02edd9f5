"""Stepping into Lightning's loops. This file has every private name of Lightning that we use.

Lightning's own checkpoints hold neither the generators nor the place in the data, and its hooks come before
a scheduler that goes by a metric has made its step. So a version is taken when a batch or an epoch is quite
done. To resume, the loops make the calls that drew the order of the data once more, with the generators as
they were then, and pass over the batches that were trained on.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._frameworks.trainers.callback import require_attributes, wrapped
from weightsvc._frameworks.trainers.generators import generator_states, set_generators
from weightsvc._frameworks.trainers.run import GENERATORS

# What we use of Lightning's loops, apart from the methods that are wrapped.
_OF_FIT_LOOP = (
    "_can_stop_early",
    "_combined_loader",
    "_combined_loader_states_to_load",
    "_data_fetcher",
    "_last_train_dl_reload_epoch",
    "_restarting",
    "is_resuming",
    "on_iteration_done",
)
_OF_EPOCH_LOOP = ("_is_training_done", "_num_ready_batches_reached", "_should_accumulate")


class Loops:
    """Follows the loops of one `fit`, and knows this rank's place in them."""

    def __init__(self, trainer: Any, callback: object) -> None:
        self._trainer = trainer
        self._callback = callback
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        require_attributes(self._fit_loop, _OF_FIT_LOOP)
        require_attributes(self._epoch_loop, _OF_EPOCH_LOOP)
        require_attributes(trainer, ["_checkpoint_connector"])
        require_attributes(trainer._checkpoint_connector, ["_loaded_checkpoint", "dump_checkpoint"])
        # The states of the generators when the loaders were made, and when the running epoch began.
        self._noted: dict[str, Any] = {}
        # The checkpoint to resume from, until Lightning has restored it, and whether Lightning has.
        self._checkpoint: dict[str, Any] | None = None
        self.has_resumed = False
        # What `place` returned in the run that is resumed, until the loops have got there.
        self._resumed: dict[str, Any] | None = None
        self._has_resumed_loaders = False
        # The counters of the epoch that is resumed in its middle.
        self._progress: dict[str, Any] | None = None

    @contextlib.contextmanager
    def followed(
        self, after_batch: Callable[[], None], after_epoch: Callable[[], None], after_run: Callable[[], None]
    ) -> Iterator[None]:
        """Wrap the methods of the loops, and call these functions between their stages."""

        def end_batch(original: Callable[[Any], None], fetcher: Any) -> None:
            original(fetcher)
            after_batch()

        def end_epoch(original: Callable[[], None]) -> None:
            original()
            after_epoch()

        def end_run(original: Callable[[], None]) -> None:
            after_run()
            original()

        connector = self._trainer._checkpoint_connector
        wrappers: list[tuple[Any, str, Callable[..., None]]] = [
            (connector, "_restore_modules_and_callbacks", self._restore_model),
            (connector, "restore_training_state", self._restore_training),
            (self._fit_loop, "setup_data", self._set_up_data),
            (self._fit_loop, "on_advance_start", self._begin_epoch),
            (self._epoch_loop, "on_run_start", self._begin_data),
            (self._epoch_loop, "on_advance_end", end_batch),
            (self._fit_loop, "on_advance_end", end_epoch),
            (self._fit_loop, "on_run_end", end_run),
        ]
        with contextlib.ExitStack() as stack:
            for owner, method, wrapper in wrappers:
                stack.enter_context(wrapped(owner, method, self._while_attached(wrapper)))
            yield

    def place(self, *, is_mid_epoch: bool) -> dict[str, Any]:
        """Return all that this rank needs to get back to where it is, beyond Lightning's own checkpoint."""
        generators = {**self._noted, "now": self._generator_states()}
        place = {
            GENERATORS: generators,
            "loader_states": self._fit_loop._combined_loader._state_dicts(),
            "epoch_of_loaders": self._fit_loop._last_train_dl_reload_epoch,
        }
        if is_mid_epoch:
            place["batches_in_epoch"] = self._fit_loop.max_batches
            place["fetched"] = self._fit_loop._data_fetcher.fetched
        return place

    def resume(self, checkpoint: dict[str, Any], place: dict[str, Any]) -> None:
        """Let `fit` go on from a checkpoint and a place, unless it has a `ckpt_path`. Call it in `setup`."""
        self._checkpoint, self._resumed = checkpoint, place

    def dump_checkpoint(self) -> dict[str, Any]:
        """Return what Lightning would write into a checkpoint. Every rank must call this."""
        return dict(self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False))

    def is_epoch_complete(self) -> bool:
        return bool(self._epoch_loop._num_ready_batches_reached())

    def is_accumulating(self) -> bool:
        """Tell whether the latest batch has left gradients that the optimizer has yet to apply."""
        return bool(self._epoch_loop._should_accumulate())

    def is_stopping(self) -> bool:
        """Tell whether the latest batch is the last, since `max_steps` is reached or a stop was asked for."""
        is_stopped = self._trainer.should_stop and self._fit_loop._can_stop_early
        return bool(is_stopped or self._epoch_loop._is_training_done)

    def _while_attached(self, wrapper: Callable[..., None]) -> Callable[..., None]:
        """Return a wrapper that stands back while a tuner runs the loops with callbacks of its own."""

        def call(original: Callable[..., None], *arguments: Any) -> None:
            if self._callback in self._trainer.callbacks:
                wrapper(original, *arguments)
            else:
                original(*arguments)

        return call

    def _restore_model(self, original: Callable[..., None], ckpt_path: Any, *rest: Any) -> None:
        """Wrap the call that reads `ckpt_path`, and restores the module and the callbacks."""
        if ckpt_path:
            self._checkpoint = self._resumed = None
        if self._checkpoint:
            self._trainer._checkpoint_connector._loaded_checkpoint = self._checkpoint
        original(ckpt_path, *rest)

    def _restore_training(self, original: Callable[[], None]) -> None:
        """Wrap the call that restores the loops and the optimizers.

        A tuner may come before it, with a checkpoint of its own, and leaves Lightning without any.
        """
        connector = self._trainer._checkpoint_connector
        if self._checkpoint and not connector._loaded_checkpoint:
            connector._loaded_checkpoint = self._checkpoint
        if connector._loaded_checkpoint is self._checkpoint:
            self._checkpoint, self.has_resumed = None, True
        original()

    def _set_up_data(self, original: Callable[[], None]) -> None:
        """Wrap the call that makes the loaders and their first iterator, if there are none or new are due."""
        fit_loop, devices = self._fit_loop, [self._trainer.strategy.root_device]
        resumed = None if self._has_resumed_loaders else self._resumed
        if resumed:
            set_generators(resumed[GENERATORS].get("at_setup"), devices)
            fit_loop._combined_loader = None
            fit_loop._combined_loader_states_to_load = resumed["loader_states"]
            # Lightning loads those only into a loop that is restarting.
            fit_loop._restarting = True
        states, loaders = generator_states(devices), fit_loop._combined_loader
        original()
        if not self._noted or fit_loop._combined_loader is not loaders:
            self._noted["at_setup"] = states
        if resumed:
            fit_loop._last_train_dl_reload_epoch = resumed["epoch_of_loaders"]
            # `estimated_stepping_batches` makes the loaders before the loops know their epoch. Loaders that
            # may depend on the epoch must then be made again.
            may_depend_on_epoch = self._trainer.reload_dataloaders_every_n_epochs
            self._has_resumed_loaders = fit_loop.is_resuming or not may_depend_on_epoch

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        """Wrap the call that counts a new epoch and runs its hooks, unless it is resumed in its middle."""
        resumed = self._resumed
        if resumed and "fetched" in resumed:
            _require_same_epoch(resumed["batches_in_epoch"], self._fit_loop.max_batches)
            self._progress = self._epoch_loop.state_dict()
            original()
            self._forget_restart()
            return
        if resumed:
            self._forget_restart()
            self._set_generators(resumed, "now")
            self._resumed = None
        original()

    def _begin_data(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Wrap the call that starts an epoch's pass over the data."""
        resumed, self._resumed = self._resumed, None
        if resumed:
            self._set_generators(resumed, "at_epoch")
        self._noted["at_epoch"] = self._generator_states()
        if not resumed:
            original(fetcher)
            return
        if resumed["loader_states"]:
            # The loaders have found their own place, and a restarting loop keeps their iterator.
            self._epoch_loop.load_state_dict(self._progress)
            original(fetcher)
        else:
            original(fetcher)
            _pass_over(fetcher, resumed["fetched"])
            self._epoch_loop.load_state_dict(self._progress)
        self._forget_restart()
        self._set_generators(resumed, "now")

    def _forget_restart(self) -> None:
        """Let the loops run as if they had never stopped. Restarting ones leave out steps of schedulers."""
        for loop in (self._fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()

    def _generator_states(self) -> dict[str, Any]:
        loaders = self._fit_loop._combined_loader.flattened
        return generator_states([self._trainer.strategy.root_device], loaders)

    def _set_generators(self, place: dict[str, Any], moment: str) -> None:
        loaders = self._fit_loop._combined_loader.flattened
        set_generators(place[GENERATORS].get(moment), [self._trainer.strategy.root_device], loaders)


def _pass_over(fetcher: Any, count: int) -> None:
    """Fetch batches and drop them, until `count` have been fetched."""
    # A `training_step` that fetches for itself is given this iterator.
    batches = getattr(fetcher, "iterator_wrapper", fetcher)
    while fetcher.fetched < count and not fetcher.done:
        next(batches, None)


def _require_same_epoch(saved_batches: float, batches: float) -> None:
    if batches != saved_batches:
        raise MismatchError(
            f"Cannot resume in the middle of an epoch of {saved_batches} batches, since an epoch now has "
            f"{batches}. Use the data, the batch size and the number of ranks of the run that was saved, or "
            "let `resume` name a version from the end of an epoch."
        )
