"""`callbacks.SaveVersion`."""

import contextlib
import logging
import math
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import keras
import numpy as np

from weightsvc._base.errors import FormatError, NotFoundError, PreconditionError
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._frameworks.keras.framework import FRAMEWORK
from weightsvc._registry.backend import Version
from weightsvc._registry.push import push
from weightsvc._registry.refs import check_tag, parse_target
from weightsvc._restore.snapshot import snapshot
from weightsvc._sources import backend_for

_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|(^|_)(mae|mse|rmse|mape|msle)\Z")
_HIGHER_IS_BETTER = re.compile(r"acc|auc|precision|recall|score|iou|io_u")


class SaveVersion(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves versions during `fit`, with the epoch, the step and the metrics as their metadata.

    Training goes on while a snapshot is uploaded, and waits only if the next is due before that is done.
    An upload that fails is raised from `fit`.

    Args:
        target: "model", or "model:tag" to move that tag to each version; either may follow a server's URL.
        every_epochs: Save after every so many epochs. The default is 1, unless `every_steps` is given.
        every_steps: Save after every so many steps.
        monitor: The metric that decides which version is the best. By default "val_loss" if `fit`
            validates, and otherwise "loss".
        mode: Whether the "min" or the "max" is best, where the metric's name does not say.
        best_tag: The tag of the best version, or None. A run must beat the version that has it.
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
        self._every_epochs, self._every_steps = every_epochs or (None if every_steps else 1), every_steps
        self._monitor, self._sign = monitor, _sign_of(monitor or "loss", mode)
        self._best_tag = None if best_tag is None else check_tag(best_tag)
        self._metadata = check_metadata(metadata or {})
        self._upload: Future[None] | None = None
        self._epoch = self._step = self._batches = self._earlier_batches = 0
        self._were_monitored: set[bool] = set()

    def on_train_begin(self, logs: Any = None) -> None:
        self._step, self._were_monitored = self._steps_taken(), set()
        # A wrong address or token should show now, and not after the first epoch.
        with contextlib.suppress(NotFoundError):
            self._backend.resolve(self._target.model, "latest")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._earlier_batches = epoch + 1, self._batches

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches = self._earlier_batches + batch + 1
        if self._upload and self._upload.done():
            self._finish_upload()
        if self._every_steps:
            before, self._step = self._step, self._steps_taken()
            is_saved_anyway = self._is_epoch_due() and batch + 1 >= (self.params.get("steps") or math.inf)
            # With steps_per_execution, a multiple may be passed without being met.
            if self._step // self._every_steps > before // self._every_steps and not is_saved_anyway:
                self._save(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_epoch_due():
            if (
                self._best_tag
                and self._monitor
                and not {self._monitor, self._monitor.removeprefix("val_")} & set(logs)
            ):
                raise FormatError(f"monitor is {self._monitor!r}, but the metrics are {sorted(logs)}.")
            self._save(logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._finish_upload()
        if self._best_tag and self._monitor and self._were_monitored == {False}:
            warnings.warn(
                f"No version was tagged {self._best_tag!r}, since none had the metric {self._monitor!r}. "
                "Validation metrics come only with versions that are saved by `every_epochs`.",
                stacklevel=2,
            )

    # tf-keras asks these of every callback.
    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks

    def _is_epoch_due(self) -> bool:
        return self._every_epochs is not None and self._epoch % self._every_epochs == 0

    def _steps_taken(self) -> int:
        """A `train_step` with optimizers of its own, as in a GAN, never uses the model's."""
        optimizer = self.model.optimizer
        is_used = optimizer is not None and getattr(optimizer, "built", True)
        return int(optimizer.iterations) if is_used else self._batches

    def _save(self, logs: Mapping[str, Any] | None) -> None:
        metrics = {name: _plain(value) for name, value in (logs or {}).items()}
        metadata = {
            **self._metadata,
            **metrics,
            "epoch": self._epoch,
            "step": self._steps_taken(),
        }
        self._were_monitored.add(self._monitor in metrics)
        self._finish_upload()
        uploader = ThreadPoolExecutor(1, "weightsvc-save")
        self._upload = uploader.submit(self._push, snapshot(FRAMEWORK, self.model), metadata)
        uploader.shutdown(wait=False)

    def _finish_upload(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            upload.result()

    def _push(self, checkpoint: Checkpoint, metadata: dict[str, Any]) -> None:
        model = self._target.model
        try:
            version = push(checkpoint, self._backend, model, self._target.selector, metadata)
            if self._best_tag:
                self._claim_if_best(version, self._best_tag)
        except Exception as error:
            # In case `fit` ends by an exception of its own, and so never asks.
            logging.getLogger("weightsvc").error(
                "Could not save epoch %d as %s: %s", metadata["epoch"], model, error
            )
            raise

    def _claim_if_best(self, version: Version, tag: str) -> None:
        """Another run may move the tag between the comparison and our move. Then it is compared again."""
        while True:
            try:
                best = self._backend.resolve(version.model, tag)
            except NotFoundError:
                best = None
            with contextlib.suppress(PreconditionError):
                if self._beats(version.metadata, best.metadata if best else {}):
                    self._backend.set_tag(
                        version.model, tag, str(version.number), if_at=best.number if best else 0
                    )
                return

    def _beats(self, metadata: dict[str, Any], best: dict[str, Any]) -> bool:
        monitor = self._monitor or ("val_loss" if "val_loss" in metadata.keys() | best.keys() else "loss")
        ours, theirs = metadata.get(monitor), best.get(monitor)
        if not isinstance(ours, float):
            return False
        return not isinstance(theirs, int | float) or self._sign * ours > self._sign * theirs


def _sign_of(monitor: str, mode: str | None) -> int:
    if mode is None and (
        _LOWER_IS_BETTER.search(monitor.lower()) or _HIGHER_IS_BETTER.search(monitor.lower())
    ):
        mode = "min" if _LOWER_IS_BETTER.search(monitor.lower()) else "max"
    if mode not in ("min", "max"):
        raise FormatError(
            f"Pass mode='min' or mode='max', to say which {monitor!r} is the best; mode is {mode!r}."
        )
    return 1 if mode == "max" else -1


def _plain(value: Any) -> Any:
    """JSON has no NaN, and a run that diverges should still be saved."""
    if isinstance(value, Mapping | str):
        return value if isinstance(value, str) else {str(key): _plain(item) for key, item in value.items()}
    if np.ndim(value):
        return list(map(_plain, np.asarray(value)))
    return float(value) if math.isfinite(value) else str(float(value))
