"""The `probe` argument of `save`."""

from typing import Any

from weightsvc._base.errors import FormatError
from weightsvc._base.names import PROBE_SCOPE
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.memory import with_hidden
from weightsvc._frameworks.probe_format import encode_activations
from weightsvc._frameworks.table import framework_of
from weightsvc._restore.framework import NO_BATCH


def with_probe(checkpoint: Checkpoint, what: object, probe: Any) -> Checkpoint:
    """Return the checkpoint with a probe: activations that the user gives, or a batch run through `what`."""
    hidden_values = encode_activations(probe)
    if hidden_values is None:
        framework = framework_of(what)
        if framework is None:
            raise FormatError(NO_BATCH)
        hidden_values = framework.record_probe(what, probe)
    return with_hidden(checkpoint, PROBE_SCOPE, hidden_values)
