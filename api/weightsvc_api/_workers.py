"""Keeping the worker processes of `weightsvc serve --workers N` running."""

import signal
import socket

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import Multiprocess, Process

from weightsvc import UnavailableError
from weightsvc_api._problems import log


def run_workers(config: uvicorn.Config, listener: socket.socket) -> None:
    """Run the workers until a signal arrives. Raise UnavailableError if one of them can never start."""
    supervisor = _Supervisor(config, [listener])
    supervisor.run()
    if supervisor.has_given_up:
        raise UnavailableError("A worker could not start, so the server has stopped. Its log has the cause.")


class _Supervisor(Multiprocess):
    """Replaces each worker that has ended, and logs how it ended.

    uvicorn's own supervisor also kills a worker that is silent for five seconds. On a busy machine, a worker
    takes longer than that to start, and so does each of its replacements.
    """

    has_given_up = False

    def keep_subprocess_alive(self) -> None:
        for place, worker in enumerate(self.processes):
            if self.should_exit.is_set() or worker.exitcode is None:
                continue
            log.error("The worker %s %s.", worker.pid, _describe_end(worker.exitcode))
            if worker.exitcode == STARTUP_FAILURE:
                self.has_given_up = True
                self.should_exit.set()
                return
            # The process is gone, so this only closes the pipe to it.
            worker.kill()
            self.processes[place] = Process(self.config, self.sockets)
            self.processes[place].start()


def _describe_end(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed by SIGKILL, which the system also sends when it runs out of memory"
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with status {exit_code}"
