"""Trying the CUDA kernels on each kind of card before a framework uses them.

ops/check/self_test.cc does that in a process of its own, since an illegal access spoils a CUDA context.
"""

import contextlib
import hashlib
import os
import signal
import subprocess
from pathlib import Path

PROGRAM = "weightsvc_self_test"
_PATIENCE_SECONDS = 300
# 2 says that another process holds the card. These signals come from outside.
_UNDECIDED = (2, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class _UndecidedError(Exception):
    pass


def find_fault(program: Path, only_number: int | None = None) -> str | None:
    """Return why the kernels must not be used, if there is a reason. By default all cards count."""
    try:
        status, listing = _run(program)
        if status:
            return f"The CUDA kernels cannot start: {_summary(status, listing)}"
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
    """The verdict is kept for this build, card and driver."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    record = state / "weightsvc/self-tests" / hashlib.sha256(program.read_bytes() + card.encode()).hexdigest()
    with contextlib.suppress(OSError):
        # One that is being written has no end yet.
        if (verdict := record.read_text("utf-8", "replace")).endswith("\n"):
            return verdict.strip() and f"{verdict.strip()}. To try again, delete {record}"
    status, output = _run(program, str(number))
    fault = _summary(status, output) if status else ""
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{fault}\n", "utf-8")
    return fault


def _run(program: Path, *arguments: str) -> tuple[int, str]:
    try:
        done = subprocess.run(
            [program, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _UndecidedError(error) from error
    if done.returncode in _UNDECIDED:
        raise _UndecidedError(_summary(done.returncode, done.stdout))
    return done.returncode, done.stdout


def _summary(status: int, output: str) -> str:
    return output.partition("\n")[0] or f"it ended with status {status}"
