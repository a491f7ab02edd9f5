"""`SaveVersion` for Lightning.

A version is the checkpoint that Lightning would write, with the module's state under "model". Its nest has
that state under "state_dict" too, so that Lightning's own loaders take a version that is exported as a .ckpt.
"""

import contextlib
import importlib
import importlib.util
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from weightsvc._base.errors import FormatError, MissingPackageError
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.nests import Foreign
from weightsvc._frameworks.nests.restoring import restore_nest
from weightsvc._frameworks.run_saver import RunSaver
from weightsvc._frameworks.trainers.callback import SavingCallback, cannot_save, wrapped
from weightsvc._frameworks.trainers.lightning_loops import Loops
from weightsvc._frameworks.trainers.run import (
    MODEL,
    RANKS,
    Run,
    State,
    read_own,
    read_shared,
    require_plain,
    version_to_resume,
)
from weightsvc._restore.model import note_source

# Lightning comes under two names, and the Trainer of each takes only callbacks of its own class.
_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise MissingPackageError("This SaveVersion needs Lightning. Add it with `pip install lightning`.")

_STATE_DICT, _OPTIMIZERS, _METRICS = "state_dict", "optimizer_states", "callback_metrics"
# The keys of what Lightning's own checkpoints lack: what the run has frozen or thawed, and the gradients of a
# step that is under way.
_SWITCHES, _GRADIENTS = "changed_switches", "gradients"
# The keys of the module's and the data module's hyperparameters, and of the class that holds each.
_HYPER_PARAMETERS = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}
_REFUSED_STRATEGIES = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1",
    "XLAStrategy": "XLA",
    "SingleDeviceXLAStrategy": "XLA",
}


class SaveVersion(SavingCallback, *(package.Callback for package in _PACKAGES)):  # type: ignore[misc]
    """Saves versions during `Trainer.fit`, with all that resuming needs and with the metrics as metadata.

    The LightningModule lies under the scope "model". Training goes on while a copy is uploaded, and waits
    only if the next is due before that is done. A failed upload is raised from `fit`. The last step is always
    saved. With `resume=True`, the same program goes on from where it was stopped.
    """

    _VALIDATION_PREFIX = "val_"
    # It is None outside `fit`.
    _fit: "_Fit | None" = None

    @property
    def state_key(self) -> str:
        return f"SaveVersion({self._saver.target})"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        for name, engine in _REFUSED_STRATEGIES.items():
            if _has_strategy(trainer, name):
                raise cannot_save(engine)
        self._fit = _Fit(self._saver, trainer, Loops(trainer, self))
        self._fit.set_up(self._resume)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.begin()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start_training()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.start_batch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.add_loss(outputs)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.has_validated = not trainer.sanity_checking

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()

    def _leave(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.closing.close()


class _Fit:
    """One call of `Trainer.fit`: it resumes, decides when a version is due, and collects what that holds."""

    run: Run

    def __init__(self, saver: RunSaver, trainer: Any, loops: Loops) -> None:
        self.closing = contextlib.ExitStack()
        self._saver = saver
        self._trainer = trainer
        self._loops = loops
        # This strategy would gather or rename the state, and loads it only from files of its own.
        self._is_parallel = _has_strategy(trainer, "ModelParallelStrategy")
        self._resumed: Checkpoint | None = None
        self._resumed_metrics: dict[str, Any] = {}
        self._resumed_switches: dict[str, bool] = {}
        self._resumed_gradients: dict[str, Any] = {}
        self._first_switches: dict[str, bool] = {}
        self._has_started = False
        # The step and the epoch, counted from 1, of the latest batch, and whether a version has that batch.
        self._step = self._epoch = 0
        self._is_saved = True
        self._is_due = False
        # Whether the model was validated, and whether an epoch has ended, since the latest batch.
        self.has_validated = self._has_ended_epoch = False
        # Lightning keeps a metric until it is logged again. These describe earlier weights.
        self._old_metrics: dict[str, Any] = {}
        # The training losses since the latest version.
        self._sum_of_losses: Any = 0.0
        self._losses = 0

    def set_up(self, resume: bool | str) -> None:
        """Start to follow the loops, and give Lightning the checkpoint to resume from, if there is one."""
        self.closing.enter_context(
            self._loops.followed(self._after_batch, self._after_epoch, self._after_run)
        )
        version = self._resumed = self.closing.enter_context(version_to_resume(self._saver, resume, "loops"))
        if version is None:
            return
        unread = (MODEL, _STATE_DICT, _OPTIMIZERS) if self._is_parallel else (MODEL,)
        checkpoint = read_shared(version, without=unread)
        self._resumed_metrics = checkpoint.pop(_METRICS)
        self._resumed_switches = checkpoint.pop(_SWITCHES, {})
        self._resumed_gradients = checkpoint.pop(_GRADIENTS, {})
        self._loops.resume(checkpoint, read_own(version))

    def begin(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        self.run = Run(self._saver, module, self._resumed, may_have_validation=trainer.enable_validation)
        self._first_switches = {name: getattr(*place) for name, place in _switches_of(module).items()}
        # What cannot be saved should show now, and not at the first version.
        callbacks = {each.state_key: each.state_dict() for each in trainer.callbacks}
        schedulers = [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]
        self.run.together(lambda: require_plain({"callbacks": callbacks, "lr_schedulers": schedulers}))
        if self._resumed is not None and self._is_parallel:
            restore_nest({MODEL: module, _OPTIMIZERS: trainer.optimizers}, self._resumed, None)

    def start_training(self) -> None:
        trainer = self._trainer
        self._step, self._has_started = trainer.global_step, True
        if self._resumed is not None and self._loops.has_resumed:
            # Schedulers and callbacks may ask for a metric before it is logged again.
            trainer.callback_metrics.update(self._resumed_metrics)
            self._old_metrics = dict(self._resumed_metrics)
            for module in trainer.lightning_module.modules():
                note_source(module, self._resumed)
            self._resume_module()
            # Lightning forgets that a run has stopped early, and would train on until it validates again.
            if any(each.wait_count >= max(each.patience, 1) for each in trainer.early_stopping_callbacks):
                trainer.should_stop = True

    def _resume_module(self) -> None:
        module = self._trainer.lightning_module
        for name, (owner, attribute) in _switches_of(module).items():
            if name in self._resumed_switches:
                setattr(owner, attribute, self._resumed_switches[name])
        gradients, self._resumed_gradients = self._resumed_gradients, {}
        for name, parameter in module.named_parameters():
            if name in gradients and not self._is_parallel:
                parameter.grad = gradients[name].to(parameter)

    def end(self) -> None:
        # Lightning skips the hooks of a run that is finished, and so the one that puts an average in place.
        if self._loops.has_resumed and not self._has_started:
            for callback in self._trainer.callbacks:
                if _ends_with_average(callback, self._trainer):
                    callback.on_train_end(self._trainer, self._trainer.lightning_module)
        self.run.end()

    def start_batch(self) -> None:
        self.run.raise_if_failed()
        if self.has_validated or self._has_ended_epoch:
            self._old_metrics = dict(self._trainer.callback_metrics)
        self.has_validated = self._has_ended_epoch = False

    def add_loss(self, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, torch.Tensor):
            # Lightning has divided it by the number of batches whose gradients it adds up.
            self._sum_of_losses += loss.detach().float().mean() * self._trainer.accumulate_grad_batches
            self._losses += 1

    def _after_batch(self) -> None:
        previous_step, self._step = self._step, self._trainer.global_step
        self._epoch = self._trainer.current_epoch + 1
        self._is_saved = False
        self._is_due = self._saver.is_step_due(previous_step, self._step)
        if self.has_validated and self.run.is_evaluation_due():
            self._is_due = True
        # The end of the epoch saves the same weights, and has the epoch's metrics too.
        if not self._loops.is_epoch_complete() and (self._is_due or self._loops.is_stopping()):
            self._save(is_mid_epoch=True)

    def _after_epoch(self) -> None:
        self._has_ended_epoch = True
        if not self._is_saved and (self._is_due or self._saver.is_epoch_due(self._epoch)):
            metrics = self._save(is_mid_epoch=False)
            if self.has_validated or not self._trainer.enable_validation:
                self.run.require_monitor(metrics)

    def _after_run(self) -> None:
        if not self._is_saved:
            self._save(is_mid_epoch=False)

    def _save(self, *, is_mid_epoch: bool) -> dict[str, Any]:
        """Start the upload of a version, and return its metrics."""
        logged = dict(self._trainer.callback_metrics)
        metrics = {name: value for name, value in logged.items() if value is not self._old_metrics.get(name)}
        if self._losses:
            metrics.setdefault("loss", self._sum_of_losses / self._losses)
        # With several validation loaders, Lightning adds the position of each to the names.
        losses = [float(metrics[name]) for name in metrics if name.startswith("val_loss/dataloader_idx_")]
        if losses:
            metrics.setdefault("val_loss", statistics.fmean(losses))
        checkpoint = self._checkpoint()
        large = {MODEL: checkpoint.pop(_STATE_DICT), _OPTIMIZERS: checkpoint.pop(_OPTIMIZERS)}
        place = self._loops.place(is_mid_epoch=is_mid_epoch)
        plain = {**checkpoint, _METRICS: logged, _SWITCHES: self._changed_switches()}
        if is_mid_epoch and self._loops.is_accumulating() and not self._is_parallel:
            plain[_GRADIENTS] = self._gradients()
        state = State(large, plain, place, self.has_validated, model_alias=_STATE_DICT)
        self.run.save(state, metrics, epoch=self._epoch, step=self._step)
        self._is_saved, self._sum_of_losses, self._losses = True, 0.0, 0
        return metrics

    def _changed_switches(self) -> dict[str, bool]:
        """Return what the run has frozen or thawed. The program may change all else before it resumes."""
        now = {name: getattr(*place) for name, place in _switches_of(self._trainer.lightning_module).items()}
        return {name: value for name, value in now.items() if value != self._first_switches.get(name)}

    def _gradients(self) -> dict[str, Any]:
        """Return the dense gradients so far, as their mean over the ranks, which is what the step uses."""
        gradients = {}
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if not parameter.requires_grad:
                continue
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
            if not own.is_sparse:
                mean = self._trainer.strategy.reduce(own, reduce_op="mean")
                if parameter.grad is not None or mean.any():
                    gradients[name] = mean.cpu()
        return gradients

    def _checkpoint(self) -> dict[str, Any]:
        """Return Lightning's checkpoint, with marks for the hyperparameters that are objects."""
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        with contextlib.ExitStack() as stack:
            if self._is_parallel:
                stack.enter_context(
                    wrapped(strategy, "lightning_module_state_dict", lambda _: module.state_dict())
                )
                stack.enter_context(wrapped(strategy, "optimizer_state", lambda _, each: each.state_dict()))
            checkpoint = self._loops.dump_checkpoint()
        if MODEL in checkpoint or RANKS in checkpoint:
            raise FormatError(
                f"SaveVersion needs the keys {MODEL!r} and {RANKS!r} of the checkpoint for itself. Let "
                "`on_save_checkpoint` use another."
            )
        for key, key_of_class in _HYPER_PARAMETERS.items():
            checkpoint.pop(key_of_class, None)
            if key in checkpoint:
                checkpoint[key] = {name: _or_mark(name, value) for name, value in checkpoint[key].items()}
        return checkpoint


def _has_strategy(trainer: Any, name: str) -> bool:
    return isinstance(trainer.strategy, tuple(getattr(each.strategies, name, ()) for each in _PACKAGES))


def _switches_of(module: Any) -> dict[str, tuple[Any, str]]:
    """Return the attributes that freezing a layer sets, each as its owner and its name."""
    switches = {name: (each, "requires_grad") for name, each in module.named_parameters()}
    for name, each in module.named_modules():
        if hasattr(each, "track_running_stats"):
            switches[name] = (each, "track_running_stats")
    return switches


def _ends_with_average(callback: Any, trainer: Any) -> bool:
    """Tell whether a callback gives the module its averaged weights only when training ends."""
    for package in _PACKAGES:
        if isinstance(callback, getattr(package.callbacks, "WeightAveraging", ())):
            return True
        if isinstance(callback, package.callbacks.StochasticWeightAveraging):
            # A module with batch normalization gets them earlier, for a further epoch.
            return bool(trainer.current_epoch - 1 == callback.swa_end)
    return False


def _or_mark(name: str, value: Any) -> Any:
    """Return a hyperparameter, or else a mark that makes an export warn that it is missing."""
    try:
        require_plain({"value": value})
    except FormatError:
        return Foreign(f"the hyperparameter {name!r}")
    return value
