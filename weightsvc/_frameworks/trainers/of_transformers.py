"""`SaveVersion` for the Trainer of transformers.

The Trainer tells its callbacks of a step's end before it logs, evaluates and steps a scheduler that goes by a
metric. So a version that falls due is taken only when the next step or epoch begins, or when training ends.

To resume, the callback wraps the trainer's `train`. It hands the Trainer a folder that holds only
trainer_state.json, from which the Trainer finds its place in the data, and restores all else itself.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from weightsvc._base.errors import FormatError
from weightsvc._base.libraries import is_instance
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.nests import nest_of
from weightsvc._frameworks.nests.restoring import restore_nest
from weightsvc._frameworks.trainers.callback import SavingCallback, cannot_save, unknown_release, wrapped
from weightsvc._frameworks.trainers.generators import generator_states, set_generators
from weightsvc._frameworks.trainers.run import GENERATORS, MODEL, Run, State, read_own, version_to_resume

_TRAINER_STATE = "trainer_state"
# The key of the epoch and the batch at which to go on, in data that has no length.
_PLACE_IN_STREAM = "place_in_stream"
# Only the Trainer's last log, its summary of the run, has this key.
_IN_SUMMARY = "train_runtime"
# The moments at which the generators are noted: the order of the data is drawn at the first.
_EPOCH_BEGIN, _STEP_BEGIN = "epoch_begin", "step_begin"


class SaveVersion(SavingCallback, transformers.TrainerCallback):  # type: ignore[misc]
    """Saves versions during `Trainer.train`, with all that resuming needs and with the metrics as metadata.

    The model lies under the scope "model", with its config and its tokenizer. Training goes on while a copy
    is uploaded, and waits only if the next is due before that is done. A failed upload is raised from
    `train`. The last step is always saved. With `resume=True`, the same program goes on where it was stopped.
    """

    _VALIDATION_PREFIX = "eval_"
    # The trainer that is training, and its run.
    _trainer: Any = None
    _run: Run | None = None
    # Whether `train` was called through `_train`, and the version from which that resumes.
    _may_resume = False
    _resumed: Checkpoint | None = None
    # Whether the Trainer has asked for the weights of that version.
    _has_loaded_model = False

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._resume:
            trainer = _calling_trainer()
            trainer.train = functools.partial(self._train, trainer, trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._resume and not self._may_resume:
            raise FormatError(
                "This SaveVersion cannot resume, since it was added after the Trainer was made. Pass it in "
                "Trainer(callbacks=[...])."
            )
        trainer = self._trainer = _calling_trainer()
        _require_supported(trainer)
        if self._resumed is not None and not self._has_loaded_model:
            raise unknown_release(trainer, "does not call `_load_from_checkpoint` when it resumes")
        evaluates = args.eval_strategy != "no"
        if evaluates and args.metric_for_best_model not in (None, "loss", "eval_loss"):
            monitor = self._VALIDATION_PREFIX + args.metric_for_best_model.removeprefix("eval_")
            self._saver.follow_trainer(monitor, "max" if args.greater_is_better else "min")
        run = self._run = Run(self._saver, trainer.model, self._resumed, may_have_validation=evaluates)
        run.files = run.together(lambda: _files_of_processor(trainer) if run.is_first_rank else {})
        self._saved_step = state.global_step
        self._is_due = False
        # The states of this rank's generators by moment: as noted in this epoch, and as still to be set.
        self._noted: dict[str, Any] = {}
        self._to_set: dict[str, Any] = {}
        if self._resumed is not None:
            restore_nest(_optimizing_objects(trainer), self._resumed, None)
            _restore_callbacks(trainer)
            self._to_set = read_own(self._resumed)[GENERATORS]
            control.should_training_stop = state.global_step >= state.max_steps or _has_stopped_early(trainer)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._set_generators(_EPOCH_BEGIN)
        self._note_generators(_EPOCH_BEGIN)
        if self._is_due:
            self._save()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._set_generators(_STEP_BEGIN)
        if self._is_due:
            self._note_generators(_STEP_BEGIN)
            self._save()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self._run is not None
        self._run.raise_if_failed()
        is_due = self._saver.is_step_due(state.global_step - 1, state.global_step)
        if is_due or self._is_evaluation_due(control):
            self._make_due(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_due = self._saver.is_epoch_due(math.ceil(state.epoch)) or control.should_training_stop
        if (is_due or self._is_evaluation_due(control)) and state.global_step > self._saved_step:
            self._make_due(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        # By the time of `on_train_end`, `load_best_model_at_end` has replaced the weights.
        if self._run and _IN_SUMMARY in (logs or ()):
            self._save_last_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self._run is not None
        self._save_last_step()
        run, self._run, self._trainer = self._run, None, None
        run.end()

    def _is_evaluation_due(self, control: Any) -> bool:
        assert self._run is not None
        return bool(control.should_evaluate) and self._run.is_evaluation_due()

    def _make_due(self, control: Any) -> None:
        self._is_due = True
        # This gives the version a training loss, and leaves no sum of losses that resuming would lose.
        control.should_log = True

    def _save_last_step(self) -> None:
        state = self._trainer.state
        if state.global_step > self._saved_step:
            has_ended_epoch = float(state.epoch).is_integer() and not _is_stream(self._trainer)
            self._note_generators(_EPOCH_BEGIN if has_ended_epoch else _STEP_BEGIN)
            self._save()

    def _save(self) -> None:
        assert self._run is not None
        trainer, step = self._trainer, self._trainer.state.global_step
        trainer_state = _trainer_state_of(trainer)
        metrics = {}
        for entry in trainer_state["log_history"]:
            if entry.get("step") == step:
                metrics.update(entry)
        has_evaluated = any(name.startswith(self._VALIDATION_PREFIX) for name in metrics)
        if losses := _losses_of_sets(trainer, metrics):
            metrics.setdefault("eval_loss", statistics.fmean(losses))
        large = {MODEL: trainer.model, **_optimizing_objects(trainer)}
        plain: dict[str, Any] = {_TRAINER_STATE: trainer_state}
        if _is_stream(trainer):
            plain[_PLACE_IN_STREAM] = _place_in_stream(trainer, is_mid_epoch=_STEP_BEGIN in self._noted)
        state = State(large, plain, {GENERATORS: self._noted}, has_evaluated)
        self._run.save(state, metrics, epoch=math.ceil(trainer.state.epoch), step=step)
        self._is_due, self._saved_step = False, step
        if has_evaluated or trainer.args.eval_strategy == "no":
            self._run.require_monitor(metrics)

    def _note_generators(self, moment: str) -> None:
        if moment == _EPOCH_BEGIN:
            self._noted = {}
        self._noted[moment] = generator_states(*_devices_and_loaders(self._trainer))

    def _set_generators(self, moment: str) -> None:
        if moment in self._to_set:
            set_generators(self._to_set.pop(moment), *_devices_and_loaders(self._trainer))

    def _train(
        self,
        trainer: Any,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        """Call the trainer's own `train`, so that it goes on from the version that `resume` names."""
        _require_supported(trainer)
        if named.get("trial") is not None and self._resume is True:
            raise FormatError(
                "This SaveVersion cannot resume in a search for hyperparameters, where each trial would go "
                "on from the one before. Pass resume=False."
            )
        resume = False if resume_from_checkpoint else self._resume
        with contextlib.ExitStack() as stack:
            version = stack.enter_context(version_to_resume(self._saver, resume, _TRAINER_STATE))
            if version is not None:
                resume_from_checkpoint = stack.enter_context(tempfile.TemporaryDirectory())
                text = json.dumps(nest_of(version, _TRAINER_STATE))
                Path(resume_from_checkpoint, "trainer_state.json").write_text(text)

                def load_model(*_: Any) -> None:
                    restore_nest({MODEL: trainer.model}, version, None)
                    self._has_loaded_model = True

                stack.enter_context(wrapped(trainer, "_load_from_checkpoint", load_model))
                if hasattr(trainer, "_run_epoch"):
                    stack.enter_context(wrapped(trainer, "_run_epoch", _run_unless_finished(trainer)))
                epoch, batches = nest_of(version).get(_PLACE_IN_STREAM, (0, 0))
                if epoch > 0:
                    stack.enter_context(wrapped(trainer, "_init_training_state", _start_at(epoch, batches)))
            self._may_resume, self._resumed, self._has_loaded_model = True, version, False
            try:
                return train(resume_from_checkpoint, *rest, **named)
            finally:
                self._may_resume, self._resumed = False, None


def _calling_trainer() -> Any:
    """Return the Trainer that is calling this callback, which it is not told."""
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and isinstance(
            frame.f_locals.get("self"), transformers.Trainer
        ):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise FormatError("This SaveVersion works only as a callback of transformers.Trainer.")


def _run_unless_finished(trainer: Any) -> Callable[..., None]:
    """Return a wrapper for an epoch. The Trainer would add a step to a run that has stopped."""

    def run_epoch(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        if not trainer.control.should_training_stop:
            original(*arguments, **named)

    return run_epoch


def _has_stopped_early(trainer: Any) -> bool:
    return any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in trainer.callback_handler.callbacks
        if isinstance(each, transformers.EarlyStoppingCallback)
    )


def _losses_of_sets(trainer: Any, metrics: dict[str, Any]) -> list[float]:
    """Return the loss of each evaluation set, if the Trainer has a dict of them."""
    if not isinstance(trainer.eval_dataset, dict):
        return []
    names = [f"eval_{name}_loss" for name in trainer.eval_dataset]
    return [metrics[name] for name in names if name in metrics]


def _is_stream(trainer: Any) -> bool:
    """Tell whether the training data has no length, so that an epoch ends when the data does."""
    return not has_length(trainer.callback_handler.train_dataloader)


def _place_in_stream(trainer: Any, *, is_mid_epoch: bool) -> list[int]:
    """Return the epoch to go on with, counted from 0, and how many of its batches were trained on."""
    begun = math.ceil(trainer.state.epoch)
    if not is_mid_epoch:
        return [begun, 0]
    # The Trainer counts the fraction of an epoch as if a stream had batches for the whole run.
    batches_in_run = trainer.state.max_steps * trainer.args.gradient_accumulation_steps
    return [begun - 1, round((trainer.state.epoch - (begun - 1)) * batches_in_run)]


def _start_at(epoch: int, batches: int) -> Callable[..., tuple[int, int]]:
    """Return a wrapper for finding the place in a stream, which the Trainer seeks in the first epoch."""

    def find_place(original: Callable[..., Any], *arguments: Any, **named: Any) -> tuple[int, int]:
        original(*arguments, **named)
        return epoch, batches

    return find_place


def _require_supported(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        raise cannot_save("DeepSpeed")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        raise cannot_save("FSDP1")
    if trainer.args.device.type == "xla":
        raise cannot_save("XLA")
    distributed_config = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(distributed_config, "pp_size", None) or 1) > 1:
        raise cannot_save("pipeline parallelism")
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        raise cannot_save("ZeroRedundancyOptimizer")


def _optimizing_objects(trainer: Any) -> dict[str, Any]:
    objects = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    if trainer.accelerator.scaler is not None:
        objects["scaler"] = trainer.accelerator.scaler
    return objects


def _devices_and_loaders(trainer: Any) -> tuple[list[Any], list[Any]]:
    devices = [trainer.args.device]
    if trainer.args.n_gpu > 1:
        devices = [torch.device(trainer.args.device.type, index) for index in range(trainer.args.n_gpu)]
    return devices, [trainer.callback_handler.train_dataloader]


def _files_of_processor(trainer: Any) -> dict[str, bytes]:
    """Return the files of the tokenizer or the processor that the Trainer would put into a checkpoint."""
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if not hasattr(processor, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        paths = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _stateful_callbacks(trainer: Any) -> list[Any]:
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]


def _trainer_state_of(trainer: Any) -> dict[str, Any]:
    """Return the content of trainer_state.json, with the callbacks' present state and without a summary."""
    # A TrainerState that is given a list of callbacks asks each for its state.
    callbacks = [*_stateful_callbacks(trainer), trainer.control]
    history = [entry for entry in trainer.state.log_history if _IN_SUMMARY not in entry]
    state = dataclasses.replace(trainer.state, stateful_callbacks=callbacks, log_history=history)
    return dict(json.loads(json.dumps(vars(state), default=_as_numbers)))


def _as_numbers(value: Any) -> Any:
    """Return a logged value that JSON does not know: an array as numbers, and anything else as text."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else str(value)


def _restore_callbacks(trainer: Any) -> None:
    """Give the callbacks their stored attributes, such as the count of early stopping. Options stay."""
    stored = {
        name: list(states) if isinstance(states, list) else [states]
        for name, states in trainer.state.stateful_callbacks.items()
    }
    callbacks = _stateful_callbacks(trainer)
    for callback in callbacks:
        if states := stored.get(type(callback).__name__):
            for attribute, value in states.pop(0).get("attributes", {}).items():
                setattr(callback, attribute, value)
