"""`callbacks.SaveVersion`, the Keras callback that saves versions of a model during `fit`.

When a version is due, the callback takes a snapshot of the model and hands it to a thread. That thread pushes
it, and moves the tag of the best version if the new one is better. At most one upload runs at a time.
"""

import contextlib
import logging
import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import keras
import numpy as np

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._frameworks.capture import snapshot
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.framework import FRAMEWORK
from weightsvc._registry.best import BestTag
from weightsvc._registry.push import push
from weightsvc._registry.refs import parse_target
from weightsvc._sources import backend_for


class SaveVersion(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves versions during `fit`, with the epoch, the step and the metrics as their metadata.

    Training goes on while a snapshot is uploaded, and waits only if the next is due before that is done.
    An upload that fails is raised from `fit`.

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
        for name, period in {"every_epochs": every_epochs, "every_steps": every_steps}.items():
            if period is not None and not (isinstance(period, int | np.integer) and period > 0):
                raise FormatError(f"{name} must be a positive integer, but is {period!r}.")
        self._target = parse_target(target)
        self._backend = backend_for(self._target.server)
        if every_epochs is None and every_steps is None:
            every_epochs = 1
        self._every_epochs = every_epochs
        self._every_steps = every_steps
        self._monitor = monitor
        self._best = None
        if best_tag is not None:
            self._best = BestTag(self._backend, self._target.model, best_tag, monitor, mode)
        self._metadata = check_metadata(metadata or {})

        self._upload: Future[None] | None = None
        # The running epoch, counted from 1, and the step at the end of the latest batch.
        self._epoch = 0
        self._step = 0
        # The batches that this callback has seen: in all, and before the running epoch.
        self._batches = 0
        self._batches_before_epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._step = self._steps_taken()
        # A wrong address or token should show now, and not after the first epoch.
        with contextlib.suppress(NotFoundError):
            self._backend.resolve(self._target.model, "latest")
        if self._best:
            may_validate = keras_private.may_get_validation_metrics(self)
            self._best.begin(may_have_validation=may_validate and self._every_epochs is not None)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        self._batches_before_epoch = self._batches

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches = self._batches_before_epoch + batch + 1
        if self._upload and self._upload.done():
            self._finish_upload()
        if self._every_steps is None:
            return
        previous_step, self._step = self._step, self._steps_taken()
        # With steps_per_execution, a multiple of `every_steps` may be passed without being met.
        is_step_due = self._step // self._every_steps > previous_step // self._every_steps
        is_last_batch = batch + 1 >= (self.params.get("steps") or math.inf)
        # The end of the epoch would save the same weights again, and has the validation metrics too.
        if is_step_due and not (is_last_batch and self._is_epoch_due()):
            self._save(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._is_epoch_due():
            return
        self._save(logs)
        if self._best and self._monitor:
            # An epoch without validation has only the training metric of that name.
            is_known = self._monitor in logs or self._monitor.removeprefix("val_") in logs
            if not is_known:
                self._finish_upload()
                raise FormatError(f"monitor is {self._monitor!r}, but the metrics are {sorted(logs)}.")

    def on_train_end(self, logs: Any = None) -> None:
        self._finish_upload()
        if self._best:
            self._best.end()

    # tf-keras calls these three methods of every callback, and Keras 3's base class lacks them.
    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False

    def _is_epoch_due(self) -> bool:
        return self._every_epochs is not None and self._epoch % self._every_epochs == 0

    def _steps_taken(self) -> int:
        """Return the optimizer's count of steps, or the batches seen if the model's optimizer is not in use.

        A `train_step` with optimizers of its own, as in a GAN, never builds the model's.
        """
        optimizer = self.model.optimizer
        if optimizer is None or not getattr(optimizer, "built", True):
            return self._batches
        return int(optimizer.iterations)

    def _save(self, logs: Mapping[str, Any] | None) -> None:
        """Take a snapshot and start its upload, once the previous upload has ended."""
        metrics = {name: _as_json(value) for name, value in (logs or {}).items()}
        metadata = {**self._metadata, **metrics, "epoch": self._epoch, "step": self._steps_taken()}
        self._finish_upload()
        uploader = ThreadPoolExecutor(1, "weightsvc-save")
        self._upload = uploader.submit(self._push, snapshot(FRAMEWORK, self.model), metadata)
        uploader.shutdown(wait=False)

    def _finish_upload(self) -> None:
        """Wait for the running upload, if there is one, and raise its error if it has failed."""
        upload, self._upload = self._upload, None
        if upload:
            upload.result()

    def _push(self, checkpoint: Checkpoint, metadata: dict[str, Any]) -> None:
        model = self._target.model
        try:
            version = push(checkpoint, self._backend, model, self._target.selector, metadata)
            if self._best:
                self._best.offer(version)
        except Exception as error:
            # The error is logged too, since `fit` may end by an exception of its own and never ask for it.
            logging.getLogger("weightsvc").error(
                "Could not save epoch %d as %s: %s", metadata["epoch"], model, error
            )
            raise


def _as_json(metric: Any) -> Any:
    """Return a metric as plain data, with floats for the numbers and tensors of any back end."""
    if isinstance(metric, str):
        return metric
    if isinstance(metric, Mapping):
        return {str(key): _as_json(item) for key, item in metric.items()}
    if np.ndim(metric):
        return [_as_json(item) for item in np.asarray(metric)]
    return float(metric)
