"""Tries the CUDA kernels on each kind of card before a framework uses them, and remembers the verdict.

The test is a program, ops/check/self_test.cc, because an illegal access spoils the CUDA context of its
process. Without arguments it prints a line for each card. Given a card's number it tests that card, and
after a failure it prints what failed and exits with a status other than 0.
"""

import contextlib
import hashlib
import os
import signal
import subprocess
from pathlib import Path

PROGRAM = "weightsvc_self_test"
_TIMEOUT_SECONDS = 300
# These statuses say nothing about the kernels: 2 means that another process holds the card, and these
# signals come from outside.
_UNDECIDED = (2, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class _UndecidedError(Exception):
    """The self-test could not start or finish, so there is no verdict to remember."""


def find_fault(program: Path, only_number: int | None = None) -> str | None:
    """Return why the CUDA kernels must not be used, or None. `only_number` limits the test to one card."""
    try:
        status, listing = _run(program)
        if status:
            return f"The CUDA kernels cannot start: {_summary(status, listing)}"
        # Cards of one kind have the same line, so only the last of them is tested.
        cards = {
            card: number for number, card in enumerate(listing.splitlines()) if only_number in (None, number)
        }
        for card, number in cards.items():
            if fault := _fault_on(program, card, number):
                advice = ". CUDA_VISIBLE_DEVICES can hide that card" if len(cards) > 1 else ""
                return f"The CUDA kernels failed their self-test on {card}: {fault}{advice}"
    except _UndecidedError as error:
        return f"The self-test of the CUDA kernels could not run: {error}. The next process will try again"
    return None


def _fault_on(program: Path, card: str, number: int) -> str:
    """Return what fails on a card, or "". The test runs once for each build, kind of card and driver."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    record = state / "weightsvc/self-tests" / hashlib.sha256(program.read_bytes() + card.encode()).hexdigest()
    with contextlib.suppress(OSError):
        verdict = record.read_text("utf-8", "replace")
        # A record that another process is still writing lacks its newline.
        if verdict.endswith("\n"):
            fault = verdict.strip()
            return f"{fault}. To try again, delete {record}" if fault else ""
    status, output = _run(program, str(number))
    fault = _summary(status, output) if status else ""
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{fault}\n", "utf-8")
    return fault


def _run(program: Path, *arguments: str) -> tuple[int, str]:
    """Return the program's exit status and output, or raise _UndecidedError if they are no verdict."""
    try:
        done = subprocess.run(
            [program, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _UndecidedError(error) from error
    if done.returncode in _UNDECIDED:
        raise _UndecidedError(_summary(done.returncode, done.stdout))
    return done.returncode, done.stdout


def _summary(status: int, output: str) -> str:
    return output.partition("\n")[0] or f"it ended with status {status}"
