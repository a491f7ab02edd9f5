"""The tag of a model's best version, which a training run moves when it saves a better one.

Versions are compared by a metric in their metadata. A run takes the tag only by beating the version that has
it, so a run that shares no such metric with that version is refused.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from weightsvc._base.errors import FormatError, MismatchError, NotFoundError, PreconditionError
from weightsvc._registry.backend import Backend, Version
from weightsvc._registry.refs import check_tag

# These patterns read a metric's name as "_words_like_these_". The web page has the same rule, in metrics.js.
_LOWER_IS_BETTER = (
    r"loss_(\w+_)?(io_?u|dice_score)|[a-z]*(loss|losses|errors?|cross_?entropy|xentropy)|mae|r?mse|mape|msle"
)
_HIGHER_IS_BETTER = (
    r"(m|mean|b|val|train|test|roc|pr)?(acc|accuracy|auc|auroc|aucroc|aucpr|precision|recall|io_?u)"
    r"|(f1|fbeta|r2)(score)?"
    r"|(f\d?|dice|jaccard|kappa|mcc|m?_?ap|ndcg|bleu|rouge(_l|\d)?|meteor|bert|clip|inception|ssim|psnr)_?score"
)
_METRIC = re.compile(rf"_((?P<lower>{_LOWER_IS_BETTER})|{_HIGHER_IS_BETTER})\d*(?=_)")
# Words that turn a metric around, as in "neg_log_loss".
_REVERSED = re.compile(r"_(neg|negative|minus|inv|inverse|delta)_(?!log_likelihood)|\A_1_")
# Words that make something else of a metric before them, as in "loss_scale".
_DERIVED = re.compile(
    r"_(scale|scaler|scaling|weights?|coef|factor|steps|std|stdev|stddev|var|variance"
    r"|gap|diff|change|drop|decrease|reduction|gain|improvement)_"
)
_HOW_TO_GO_ON = "Pass another `monitor`, a `best_tag` of this run's own, or best_tag=None."


class BestTag:
    """Keeps one tag on the best version. For each run, call `begin`, `offer` with each version, and `end`.

    `validation_prefix` is what the framework puts before the names of validation metrics.
    """

    def __init__(
        self,
        backend: Backend,
        model: str,
        tag: str,
        monitor: str | None,
        mode: str | None,
        validation_prefix: str = "val_",
    ) -> None:
        self._backend = backend
        self._model = model
        self._tag = check_tag(tag)
        self._validation_prefix = validation_prefix
        # The first of these that the best version has decides.
        self._metrics = (monitor,) if monitor else (f"{validation_prefix}loss", "loss")
        self._is_higher_better = _checked_mode(mode, self._metrics[0]) == "max"
        # The number of the version to which this run last moved the tag.
        self._own_best: int | None = None
        # Whether this run has offered any version, and any that could be compared with the best.
        self._has_offered = False
        self._has_compared = False

    def begin(self, *, may_have_validation: bool, is_resumed: bool = False) -> None:
        """Start a run, or raise MismatchError if none of its versions could be compared with the best.

        `is_resumed` says that the run goes on from a version of this model, so the best so far is its own.
        """
        self._own_best = None
        self._has_offered = self._has_compared = False
        best = self._best()
        if is_resumed and best is not None:
            self._own_best, self._has_compared = best.number, True
        metric = self._metrics[-1] if best is None else self._metric_of(best.metadata)
        if best is not None and metric is None:
            raise MismatchError(
                f"This run cannot be compared with {self._model}:{self._tag}, because that version, number "
                f"{best.number}, has no {' and no '.join(map(repr, self._metrics))}. {_HOW_TO_GO_ON}"
            )
        if str(metric).startswith(self._validation_prefix) and not may_have_validation:
            raise MismatchError(
                f"This run could never take the tag {self._tag!r} of {self._model!r}, which goes by "
                f"{metric!r}. A version has that only if the run validates just before it is saved, as at "
                f"the end of an epoch with `every_epochs`. {_HOW_TO_GO_ON}"
            )

    def offer(self, version: Version) -> None:
        """Move the tag to the version, if that is better than the one that has the tag."""
        self._has_offered = True
        while True:
            best = self._best()
            if not self._beats(version, best):
                return
            present_number = 0 if best is None else best.number
            try:
                self._backend.set_tag(self._model, self._tag, str(version.number), if_at=present_number)
            except PreconditionError:
                continue  # Another run has moved the tag since the comparison.
            self._own_best = version.number
            return

    def end(self) -> None:
        """Raise MismatchError if the run has saved versions, and none could be compared after all.

        `begin` cannot foresee a metric that never comes, or another run that takes the tag meanwhile.
        """
        if self._has_offered and not self._has_compared:
            best = self._best()
            metric = None if best is None else self._metric_of(best.metadata)
            lacking = (metric,) if metric else self._metrics
            raise MismatchError(
                f"This run's versions are saved, but none could take the tag {self._tag!r} of "
                f"{self._model!r}: they lack the metric by which it goes, "
                f"{' or '.join(map(repr, lacking))}. {_HOW_TO_GO_ON}"
            )

    def _best(self) -> Version | None:
        try:
            return self._backend.resolve(self._model, self._tag)
        except NotFoundError:
            return None

    def _metric_of(self, metadata: Mapping[str, Any]) -> str | None:
        """Return the metric by which a version with this metadata is judged, or None if it has none."""
        return next((name for name in self._metrics if _score(metadata, name) is not None), None)

    def _beats(self, version: Version, best: Version | None) -> bool:
        metric = self._metric_of(version.metadata if best is None else best.metadata)
        is_own_best = best is not None and best.number == self._own_best
        if is_own_best and _score(version.metadata, self._metrics[0]) is not None:
            # A run's first validation replaces what the run itself had tagged by the training loss.
            metric = self._metrics[0]
        score = _score(version.metadata, metric)
        if score is None:
            return False
        self._has_compared = True
        if not math.isfinite(score):
            return False
        best_score = None if best is None else _score(best.metadata, metric)
        if best_score is None or not math.isfinite(best_score):
            return True
        return score > best_score if self._is_higher_better else score < best_score


def _score(metadata: Mapping[str, Any], metric: str | None) -> float | None:
    """Return a metric as a number, or None if it is absent. It may be stored as text, such as "nan"."""
    if metric is None:
        return None
    try:
        return float(metadata[metric])
    except (KeyError, TypeError, ValueError):
        return None


def _checked_mode(mode: str | None, monitor: str) -> str:
    """Return "min" or "max": the mode that was given, or else the one that the metric's name implies."""
    if mode in ("min", "max"):
        return mode
    if mode is None and (implied := _implied_mode(monitor)):
        return implied
    raise FormatError(
        f"Pass mode='min' or mode='max', to say which {monitor!r} is the best; mode is {mode!r}."
    )


def _implied_mode(monitor: str) -> str | None:
    """Return "min" or "max" by the last known metric in a name, or None if the name does not settle it."""
    words = re.findall(r"[A-Z]*[a-z]+\d*|[A-Z]+\d*|\d+", monitor.replace("@", "_at_"))
    # In "fpr_at_95_recall", the recall is only a condition.
    subject, _, _ = "_".join(words).lower().partition("_at_")
    name = f"_{subject}_"
    metrics = list(_METRIC.finditer(name))
    if not metrics or _REVERSED.search(name) or _DERIVED.search(name, metrics[-1].end()):
        return None
    if metrics[-1]["lower"]:
        return "min"
    # "loss_f1" may be a loss that is made of F1, or the F1 of a class that is called "loss".
    return None if any(metric["lower"] for metric in metrics) else "max"
