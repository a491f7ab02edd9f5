"""The callback for Lightning's Trainer."""

from weightsvc._frameworks.trainers.of_lightning import SaveVersion

__all__ = ["SaveVersion"]
