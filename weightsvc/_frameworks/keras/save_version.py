"""`callbacks.SaveVersion`, the Keras callback that saves versions of a model during `fit`.

The callback decides when a version is due, and takes the snapshot. run_saver.py uploads it and tags the best.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import keras

from weightsvc._frameworks.capture import snapshot
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of
from weightsvc._frameworks.keras.framework import FRAMEWORK
from weightsvc._frameworks.run_saver import RunSaver
from weightsvc._frameworks.values import value_of
from weightsvc._restore.framework import ProcessGroup
from weightsvc._restore.ranks import fail_together

_Result = TypeVar("_Result")


class SaveVersion(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves versions during `fit`, with the epoch, the step and the metrics as their metadata.

    Training goes on while a snapshot is uploaded, and waits only if the next is due before that is done.
    An upload that fails is raised from `fit`. Where several processes train one model, each passes this
    callback, and they make one version.

    Args:
        target: "model", or "model:tag" to move that tag to each version; either may follow a server's URL.
        every_epochs: Save after every so many epochs. The default is 1, unless `every_steps` is given.
        every_steps: Save after every so many steps.
        monitor: The metric that decides which version is the best. By default "val_loss" if the best
            so far has one, and otherwise "loss".
        mode: Whether the "min" or the "max" is best, where the metric's name does not say.
        best_tag: The tag of the best version, or None. A run must beat the version that has it, and is
            refused at its start if it cannot be compared with that version.
        metadata: Stored with every version.
    """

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
    ) -> None:
        super().__init__()
        # tf-keras then does not fetch each batch's metrics, which it refuses to do from a cluster.
        self._supports_tf_logs = True
        self._saver = RunSaver(
            target,
            every_epochs=every_epochs,
            every_steps=every_steps,
            monitor=monitor,
            mode=mode,
            best_tag=best_tag,
            metadata=metadata,
        )
        # The processes that share the model in this run, if there are several.
        self._group: ProcessGroup | None = None
        self._has_sought_group = False
        # The running epoch, counted from 1, and the step at the end of the latest batch.
        self._epoch = 0
        self._step = 0
        # The batches that this callback has seen: in all, and before the running epoch.
        self._batches = 0
        self._batches_before_epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._step = self._steps_taken()
        may_validate = keras_private.may_get_validation_metrics(self)
        may_validate = may_validate and self._saver.every_epochs is not None
        # A model that its first batch builds has no variables yet, by which to tell who shares it.
        has_variables = bool(self.model.built and self.model.weights)
        self._has_sought_group = has_variables and backend_of(self.model).can_meet_before_training
        self._group = self._seek_group() if self._has_sought_group else None
        self._on_all(lambda: self._saver.begin(may_have_validation=may_validate))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        self._batches_before_epoch = self._batches

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        previous_batches, self._batches = self._batches, self._batches_before_epoch + batch + 1
        # Processes that share a model hear of a failure at their next save, so that all stop at one step.
        if self._group is None:
            self._saver.raise_if_failed()
        if self._saver.every_steps is None:
            return
        previous_step = self._step
        coordinator = keras_private.coordinator_of(self.model)
        if coordinator:
            # The batch has only been scheduled, so the optimizer has not counted it yet.
            self._step += self._batches - previous_batches
        else:
            self._step = self._steps_taken()
        # With steps_per_execution, a multiple of `every_steps` may be passed without being met.
        is_step_due = self._saver.is_step_due(previous_step, self._step)
        is_last_batch = batch + 1 >= (self.params.get("steps") or math.inf)
        # The end of the epoch would save the same weights again, and has the validation metrics too.
        if is_step_due and not (is_last_batch and self._saver.is_epoch_due(self._epoch)):
            if coordinator:
                coordinator.join()
                logs = coordinator.fetch(logs)
            self._save(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._saver.is_epoch_due(self._epoch):
            self._save(logs)
            self._saver.require_monitor(logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._on_all(self._saver.end)

    # tf-keras calls these three methods of every callback, and Keras 3's base class lacks them.
    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False

    def _steps_taken(self) -> int:
        """Return the optimizer's count of steps, or the batches seen if the model's optimizer is not in use.

        A `train_step` with optimizers of its own, as in a GAN, never builds the model's.
        """
        optimizer = self.model.optimizer
        if optimizer is None or not getattr(optimizer, "built", True):
            return self._batches
        return int(value_of(optimizer.iterations))

    def _save(self, logs: Mapping[str, Any] | None) -> None:
        backend = backend_of(self.model)
        if backend.is_spare_copy(self.model):
            return
        if not self._has_sought_group:
            self._group, self._has_sought_group = self._seek_group(), True
        self._on_all(self._saver.finish_upload)
        has_others = self._group is not None
        taken = self._on_all(lambda: snapshot(FRAMEWORK, self.model, may_lack_shards=has_others))
        step = self._steps_taken()
        self._saver.save(lambda: taken, logs or {}, epoch=self._epoch, step=step, sharded_over=self._group)
        if has_others and not backend.has_own_channel:
            self._saver.finish_upload()

    def _seek_group(self) -> ProcessGroup | None:
        """Return the processes that have this callback too. One that calls `save` meanwhile is not taken."""
        return backend_of(self.model).process_group(FRAMEWORK, self.model, "save during fit")

    def _on_all(self, work: Callable[[], _Result]) -> _Result:
        """Do `work`, and raise on all processes that share the model if it fails on one."""
        return fail_together(self._group, "save", work)
