"""Calling the command line in the test's own process, which saves a second for each command."""

import contextlib
import io
import os
import warnings
from typing import NamedTuple
from unittest import mock

import pytest

from weightsvc._cli import run_command


class Printed(NamedTuple):
    stdout: str
    stderr: str


def run_cli(*arguments, status=0, environment=None):
    """Run `weightsvc ARGUMENTS`, check its exit status, and return what it printed."""
    with (
        mock.patch.dict(os.environ, environment or {}),
        # The suite turns warnings into errors, but a user's process prints them.
        warnings.catch_warnings(action="default", category=UserWarning),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as ended,
    ):
        run_command([str(argument) for argument in arguments])
    printed = Printed(stdout.getvalue(), stderr.getvalue())
    assert ended.value.code == status, printed
    return printed
