"""The workers of a MultiWorkerMirroredStrategy as a ProcessGroup, so that they save and restore one version.

They talk through the key-value store of the cluster's coordination service. Unlike a collective op, a wait
for a key can end, and cannot be mixed up with the collectives of a training step.

Programs often call `save` on the chief alone, so each call starts with a roll call. A chief to whom no other
worker comes saves by itself, since it has a copy of every variable. The exception is a variable that is
synchronized on read, whose value is made of those of all workers.

A worker that comes to such a save too late gets its outcome. Calls cannot be paired by counting, since the
worker may as well have skipped that save. So a save is known by its target and the mirrored values, which
every step of training changes.
"""

import base64
import contextlib
import hashlib
import logging
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from weightsvc._base.errors import UnavailableError, WeightsvcError
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.tensors import shards_of, to_array
from weightsvc._restore.framework import Framework, NoValuesError, ProcessGroup

# How long a chief waits for a first other worker before it saves alone. They have made the same steps as it.
_SECONDS_BEFORE_SAVING_ALONE = 30.0
# How long any other roll call waits. The chief may have work of its own to do, such as an evaluation.
_SECONDS_BEFORE_GIVING_UP = 1800.0
# After so long, a worker logs what it is waiting for.
_SECONDS_BEFORE_LOGGING = 10.0
# How often a waiting worker checks that the other one is still running.
_POLL_SECONDS = 1.0
# How many values of each variable tell one step of training from another.
_SAMPLE_SIZE = 1024

# Whether the chief stayed alone in the latest roll call.
_is_alone = False
# For each fingerprint, how many saves this process knows the chief to have made alone.
_lone_saves: Counter[str] = Counter()


def workers_of(framework: Framework, what: Any, verb: str) -> ProcessGroup | None:
    """Return the workers that mirror a model, once all have come, or None. To save, they meet later."""
    if not tf_private.is_in_cluster():
        return None
    strategy = _strategy_among(variable.first_shard for variable in framework.walk(what).variables)
    if strategy is None:
        return None
    resolver = strategy.cluster_resolver
    jobs = resolver.cluster_spec().as_dict()
    tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
    own = (resolver.task_type, resolver.task_id)
    if len(tasks) < 2 or own not in tasks:
        return None
    workers = _Workers([f"/job:{job}/replica:0/task:{index}" for job, index in tasks], tasks.index(own))
    if verb != "save":
        workers.call_roll(verb)
    return workers


def require_readable(variable: Any) -> None:
    """Raise a NoValuesError if reading a variable would wait for workers that are not coming."""
    if not _is_alone:
        return
    [mirrored, *_] = shards_of(variable)
    is_reduced = (
        _strategy_among([mirrored]) is not None
        and mirrored.synchronization == tf.VariableSynchronization.ON_READ
        and mirrored.aggregation != tf.VariableAggregation.ONLY_FIRST_REPLICA
    )
    if is_reduced:
        raise NoValuesError(
            "its value is made of those of all workers, as a batch normalization's statistics are, and no "
            f"other worker came to save within {_SECONDS_BEFORE_SAVING_ALONE:.0f} s. Call `save`, or pass "
            "`SaveVersion`, on every worker, before any slow work of its own; they make one version"
        )


def _strategy_among(variables: Iterable[Any]) -> Any:
    """Return the MultiWorkerMirroredStrategy of the first variable that has one, or None."""
    for variable in variables:
        strategy = getattr(shards_of(variable)[0], "distribute_strategy", None)
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return strategy
    return None


def _fingerprint(target: str, variables: Iterable[Any]) -> str:
    """Return a digest that is the same on all workers that save the same values to the same target."""
    digest = hashlib.sha256(ascii(target).encode())
    for variable in variables:
        strategy = _strategy_among([variable])
        if strategy is None:
            continue
        [mirrored, *_] = shards_of(variable)
        digest.update(str(mirrored.shape).encode())
        if mirrored.synchronization != tf.VariableSynchronization.ON_READ and mirrored.dtype != tf.string:
            values = tf.reshape(strategy.experimental_local_results(mirrored)[0], [-1])
            digest.update(to_array(values[:: max(1, len(values) // _SAMPLE_SIZE)]).tobytes())
    return digest.hexdigest()


def _claim(key: str, value: str) -> str | None:
    """Put a value under a key unless it has one, and return the one that it has then."""
    try:
        tf_private.set_cluster_key(key, value)
    except tf.errors.AlreadyExistsError:
        return tf_private.cluster_key(key, _SECONDS_BEFORE_LOGGING)
    except tf.errors.OpError as error:
        raise UnavailableError(
            "The connection to the chief is lost. If it has waited in vain, it may have saved alone."
        ) from error
    return value


class _Workers(ProcessGroup):
    """The workers in one `save`, one `restore` or one run of `SaveVersion`. The chief has rank 0."""

    def __init__(self, tasks: list[str], rank: int) -> None:
        self.rank = rank
        self._tasks = tasks
        # Each worker but the chief has a random mailbox, which starts the keys of its messages in this group.
        self._mailboxes: dict[int, str] = {}
        self._round = 0

    def meet_to_save(self, target: str, variables: Iterable[Any], save: Callable[[], int]) -> int:
        fingerprint = _fingerprint(target, variables)
        # Whoever sets this key first decides: a worker that comes, or the chief that stops waiting.
        key = f"weightsvc/saves/{fingerprint}/{_lone_saves[fingerprint]}"
        if self.rank == 0:
            self.call_roll("save", lambda: _claim(key, "alone") == "alone")
            if _is_alone:
                _lone_saves[fingerprint] += 1
                return self._save_alone(f"{key}-outcome", save)
        elif _claim(key, "together") == "alone":
            _lone_saves[fingerprint] += 1
            return self._outcome_of_chief(f"{key}-outcome")
        else:
            try:
                self.call_roll("save")
            finally:
                with contextlib.suppress(tf.errors.OpError):
                    tf_private.delete_cluster_key(key)
        return save()

    def _save_alone(self, key: str, save: Callable[[], int]) -> int:
        """Save, and leave the version's number or the error under a key, for workers that come late."""
        try:
            number = save()
        except BaseException as error:
            kind = type(error) if isinstance(error, WeightsvcError) else UnavailableError
            tf_private.set_cluster_key(key, _encode((kind, str(error))))
            raise
        tf_private.set_cluster_key(key, _encode(number))
        return number

    def _outcome_of_chief(self, key: str) -> int:
        """Return the number of the version that the chief has saved alone, or raise its error."""
        outcome = _decode(self._wait_for(key, 0))
        if isinstance(outcome, int):
            return outcome
        kind, message = outcome
        raise kind(f"This worker came too late, and the chief could not save alone: {message}")

    def call_roll(self, verb: str, may_stay_alone: Callable[[], bool] = lambda: True) -> None:
        """Wait until all workers have come to do the same thing."""
        global _is_alone
        _is_alone = False
        if self.rank != 0:
            self._answer_roll_call(verb)
            return
        others = range(1, len(self._tasks))
        if verb != "restore" and not self._does_any_come(others, verb) and may_stay_alone():
            logging.getLogger("weightsvc").warning(
                "No other worker has come to save, so the chief saves alone. To spare it the wait, call "
                "`save`, or pass `SaveVersion`, on every worker. They make one version."
            )
            _is_alone = True
            return
        for rank in others:
            self._mailboxes[rank] = self._wait_for(_roll_key(verb, rank), rank, verb)
        for rank, mailbox in self._mailboxes.items():
            tf_private.delete_cluster_key(_roll_key(verb, rank))
            tf_private.set_cluster_key(f"{mailbox}/welcome", verb)

    def all_gather(self, message: Any) -> list[Any]:
        """Pass all messages through the chief. It returns last, since the store ends with its process."""
        self._round += 1
        if self.rank != 0:
            start = f"{self._mailboxes[self.rank]}/{self._round}"
            tf_private.set_cluster_key(f"{start}/message", _encode(message))
            messages: list[Any] = _decode(self._take(f"{start}/all", 0))
            # The chief may exit as soon as this arrives, before it has confirmed that.
            with contextlib.suppress(tf.errors.OpError):
                tf_private.set_cluster_key(f"{start}/received", "yes")
            return messages
        starts = {rank: f"{mailbox}/{self._round}" for rank, mailbox in self._mailboxes.items()}
        messages = [
            message,
            *(_decode(self._take(f"{start}/message", rank)) for rank, start in starts.items()),
        ]
        encoded = _encode(messages)
        for start in starts.values():
            tf_private.set_cluster_key(f"{start}/all", encoded)
        for rank, start in starts.items():
            self._take(f"{start}/received", rank)
        return messages

    def _answer_roll_call(self, verb: str) -> None:
        mailbox = self._mailboxes[self.rank] = f"weightsvc/{secrets.token_hex(8)}"
        tf_private.set_cluster_key(_roll_key(verb, self.rank), mailbox)
        try:
            self._wait_for(f"{mailbox}/welcome", 0, verb)
        except BaseException:
            with contextlib.suppress(tf.errors.OpError):
                tf_private.delete_cluster_key(_roll_key(verb, self.rank))
            raise
        tf_private.delete_cluster_key(f"{mailbox}/welcome")

    def _does_any_come(self, ranks: range, verb: str) -> bool:
        """Tell whether another worker answers the roll call soon. Those that have exited never will."""
        deadline = time.monotonic() + _SECONDS_BEFORE_SAVING_ALONE
        while time.monotonic() < deadline:
            for rank in ranks:
                if tf_private.cluster_key(_roll_key(verb, rank), _POLL_SECONDS / len(ranks)):
                    return True
            if not any(tf_private.is_task_running(self._tasks[rank]) for rank in ranks):
                break
        return False

    def _take(self, key: str, rank: int) -> str:
        """Return and delete what a worker puts under a key. It may first upload for any length of time."""
        value = self._wait_for(key, rank)
        tf_private.delete_cluster_key(key)
        return value

    def _wait_for(self, key: str, rank: int, verb: str | None = None) -> str:
        """Return what a worker puts under a key, or raise if it stops. With `verb`, it is a roll call."""
        task, start, has_logged = self._tasks[rank], time.monotonic(), False
        advice = f"Under MultiWorkerMirroredStrategy, every worker must {verb or 'take part'}."
        is_running = True
        while True:
            try:
                if value := tf_private.cluster_key(key, _POLL_SECONDS):
                    return value
            except tf.errors.OpError as error:
                raise UnavailableError(f"The connection to the chief is lost. {advice}") from error
            # The key was asked for once more, since the worker may have set it just before it exited.
            if not is_running:
                raise UnavailableError(f"The worker {task} has stopped. {advice}")
            is_running = tf_private.is_task_running(task)
            waited = time.monotonic() - start if verb else 0
            if waited > _SECONDS_BEFORE_GIVING_UP:
                raise UnavailableError(
                    f"The worker {task} did not come to {verb} in {waited:.0f} s. {advice}"
                )
            if waited > _SECONDS_BEFORE_LOGGING and not has_logged:
                logging.getLogger("weightsvc").warning("Waiting for the worker %s. %s", task, advice)
                has_logged = True


def _roll_key(verb: str, rank: int) -> str:
    return f"weightsvc/{verb}/{rank}"


def _encode(message: Any) -> str:
    return base64.b64encode(pickle.dumps(message)).decode()


def _decode(text: str) -> Any:
    # It comes from a worker of the same cluster, which can run any op in this process anyway.
    return pickle.loads(base64.b64decode(text))
