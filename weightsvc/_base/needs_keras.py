"""Importing this calls `require_keras`."""

from weightsvc._base.environment import require_keras

require_keras()
