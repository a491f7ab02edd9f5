"""Saving versions during a training run: what the `SaveVersion` callbacks of all frameworks share.

When a version is due, a callback hands over a snapshot and the metrics. A thread pushes the snapshot, and
moves the tag of the best version if the new one is better. At most one upload runs at a time.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._frameworks.together import save_together
from weightsvc._registry.best import BestTag
from weightsvc._registry.push import push
from weightsvc._registry.refs import parse_ref, parse_target
from weightsvc._restore.framework import ProcessGroup
from weightsvc._sources import backend_for

_UPLOADER = "weightsvc-save"


def _wait_for_uploads() -> None:
    for thread in threading.enumerate():
        if thread.name.startswith(_UPLOADER):
            thread.join()


# A program that ends by an exception or by Ctrl-C keeps the version that it is uploading. The upload needs
# pools of threads, which Python closes before it calls what `atexit` has, but after it calls this.
if hasattr(threading, "_register_atexit"):
    threading._register_atexit(_wait_for_uploads)


class RunSaver:
    """Holds the options of a `SaveVersion`, and uploads its versions while training goes on.

    For each run, call `begin`, `save` whenever a version is due, and `end`.
    """

    def __init__(
        self,
        target: str,
        *,
        every_epochs: int | None,
        every_steps: int | None,
        monitor: str | None,
        mode: str | None,
        best_tag: str | None,
        metadata: Mapping[str, Any] | None,
        validation_prefix: str = "val_",
    ) -> None:
        for name, period in {"every_epochs": every_epochs, "every_steps": every_steps}.items():
            if period is not None and not (isinstance(period, int | np.integer) and period > 0):
                raise FormatError(f"{name} must be a positive integer, but is {period!r}.")
        self._has_own_period = every_epochs is not None or every_steps is not None
        if not self._has_own_period:
            every_epochs = 1
        self.every_epochs = every_epochs
        self.every_steps = every_steps
        self.target = parse_target(target)
        self.backend = backend_for(self.target.server)
        self._validation_prefix = validation_prefix
        self._best_tag = best_tag
        self._has_own_judge = monitor is not None or mode is not None
        self._judge_by(monitor, mode)
        self._metadata = check_metadata(metadata or {})
        self._upload: Future[None] | None = None

    def follow_trainer(self, monitor: str, mode: str) -> None:
        """Let the metric by which the trainer picks its best model decide, unless the options name one."""
        if not self._has_own_judge:
            self._judge_by(monitor, mode)

    def _judge_by(self, monitor: str | None, mode: str | None) -> None:
        self._monitor = monitor
        self._best: BestTag | None = None
        if self._best_tag is not None:
            model, prefix = self.target.model, self._validation_prefix
            self._best = BestTag(self.backend, model, self._best_tag, monitor, mode, prefix)

    def begin(self, *, may_have_validation: bool, resumed: Checkpoint | None = None) -> None:
        """Start a run, or raise if the registry is out of reach or the run could never take the best tag."""
        # A wrong address or token should show now, and not after the first epoch.
        with contextlib.suppress(NotFoundError):
            self.backend.resolve(self.target.model, "latest")
        if self._best:
            ref = None if resumed is None else resumed.ref
            is_resumed = ref is not None and parse_ref(ref).model == self.target.model
            self._best.begin(may_have_validation=may_have_validation, is_resumed=is_resumed)

    def is_epoch_due(self, epoch: int) -> bool:
        """Tell whether a version is due at the end of this epoch, which is counted from 1."""
        return self.every_epochs is not None and epoch % self.every_epochs == 0

    def is_step_due(self, previous_step: int, step: int) -> bool:
        """Tell whether a multiple of `every_steps` was met or passed on the way from one step to another."""
        return self.every_steps is not None and step // self.every_steps > previous_step // self.every_steps

    def is_evaluation_due(self, *, is_latest_evaluated: bool) -> bool:
        """Tell whether weights that were evaluated are due as a version, so that they can be the best.

        Under a period that the options give, only the first evaluation after a version that had none is.
        """
        if self._best is None or self._monitor == "loss":
            return False
        return not (self._has_own_period and is_latest_evaluated)

    def save(
        self,
        take_snapshot: Callable[[], Checkpoint],
        metrics: Mapping[str, Any],
        *,
        epoch: int,
        step: int,
        sharded_over: ProcessGroup | None = None,
    ) -> None:
        """Take a snapshot and start its upload, once the previous upload has ended and freed its memory.

        With `sharded_over`, each rank calls this with its own shards. Only the uploads may use that group,
        since its collectives run on their threads.
        """
        plain_metrics = {name: _as_json(value) for name, value in metrics.items()}
        metadata = {**self._metadata, **plain_metrics, "epoch": epoch, "step": step}
        self.finish_upload()
        uploader = ThreadPoolExecutor(1, _UPLOADER)
        self._upload = uploader.submit(self._push, take_snapshot(), metadata, sharded_over)
        uploader.shutdown(wait=False)

    def raise_if_failed(self) -> None:
        """Raise the error of an upload that has failed. This does not wait for one that is running."""
        if self._upload and self._upload.done():
            self.finish_upload()

    def finish_upload(self) -> None:
        """Wait for the running upload, if there is one, and raise its error if it has failed."""
        upload, self._upload = self._upload, None
        if upload:
            upload.result()

    def require_monitor(self, metrics: Mapping[str, Any]) -> None:
        """Raise FormatError if the metrics at the end of an epoch show that `monitor` names none of them."""
        if not (self._best and self._monitor):
            return
        # An epoch without validation has only the training metric of that name.
        if (
            self._monitor not in metrics
            and self._monitor.removeprefix(self._validation_prefix) not in metrics
        ):
            self.finish_upload()
            raise FormatError(f"monitor is {self._monitor!r}, but the metrics are {sorted(metrics)}.")

    def end(self) -> None:
        """Wait for the last upload, and raise if it has failed or if no version could take the best tag."""
        self.finish_upload()
        if self._best:
            self._best.end()

    def _push(self, checkpoint: Checkpoint, metadata: dict[str, Any], group: ProcessGroup | None) -> None:
        model = self.target.model
        try:
            if group is None:
                version = push(checkpoint, self.backend, model, self.target.selector, metadata)
            else:
                number = save_together(
                    group,
                    checkpoint,
                    self.backend,
                    self.target,
                    lambda own: own,
                    metadata,
                    lambda: None,
                    partial=False,
                )
                version = self.backend.resolve(model, str(number))
            if self._best and (group is None or group.rank == 0):
                self._best.offer(version)
        except Exception as error:
            # The error is logged too, since the run may end by an exception of its own and never ask for it.
            logging.getLogger("weightsvc").error(
                "Could not save epoch %d as %s: %s", metadata["epoch"], model, error
            )
            raise


def _as_json(metric: Any) -> Any:
    """Return a metric as plain data, with floats for the numbers and tensors of any back end."""
    if isinstance(metric, str | None):
        return metric
    if isinstance(metric, Mapping):
        return {str(key): _as_json(item) for key, item in metric.items()}
    if np.ndim(metric):
        return [_as_json(item) for item in np.asarray(metric)]
    return float(metric)
