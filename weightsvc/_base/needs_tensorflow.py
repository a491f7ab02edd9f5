"""Importing this calls `require_tensorflow`."""

from weightsvc._base.environment import require_tensorflow

require_tensorflow()
