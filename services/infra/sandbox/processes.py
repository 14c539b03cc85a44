"""Starts the fork server, and talks to the processes that it forks. These calls block."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from shoal.services.infra.errors import UnavailableError, first_line
from shoal.services.infra.sandbox.budget import SandboxBudget

FORK_SERVER = f"{__package__}.fork_server"
# Threads would make forking unsafe, and their stacks and arenas would count against a budget.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


class Child:
    """A forked process. It ends once it is killed or forgotten, or this process has died."""

    def __init__(self, connection: Connection, lifeline: Connection) -> None:
        self.is_fresh = True  # whether it is fit to serve another request
        self._connection = connection
        self._lifeline = lifeline

    @property
    def has_died(self) -> bool:
        """Whether the process has ended. Ask only between jobs, when a live one sends nothing."""
        return self._connection.poll()

    def run(self, job: Callable[[Any], Any], budget: SandboxBudget) -> Any:
        """Returns the job's result. If the process dies, the job is taken to be over its budget."""
        self.is_fresh = False
        try:
            self._connection.send((job, budget.cpu_s, budget.memory_bytes))
            result, error, self.is_fresh = self._connection.recv()
        except (EOFError, OSError):
            raise budget.refusal() from None
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        """Ends the process. Any thread may call this, even during a job."""
        self._lifeline.close()


class ForkServer:
    """The handle of a fork server, which is started for the first fork, and again if it dies."""

    def __init__(self, prepare: Callable[[], Any]) -> None:
        self._prepare = prepare
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._end: Callable[[], object] = lambda: None
        self._is_closed = False

    def fork(self) -> Child:
        try:
            (ours, theirs), (watched, lifeline) = Pipe(), Pipe(duplex=False)
            with theirs, watched, self._lock:
                socket.send_fds(self._running(), [b"."], [theirs.fileno(), watched.fileno()])
            ours.recv_bytes()  # from here on, it watches its lifeline
        except (EOFError, OSError) as error:
            raise UnavailableError(f"a sandbox did not start: {first_line(error)}") from error
        return Child(ours, lifeline)

    def close(self) -> None:
        self._is_closed = True
        self._end()

    def _running(self) -> socket.socket:
        if self._is_closed:
            raise UnavailableError("the service is stopping")
        if self._process is not None and self._control is not None and self._process.poll() is None:
            return self._control
        self._end()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", FORK_SERVER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # a signal to the service must let open requests finish
            )
        self._end = weakref.finalize(self, _end, self._process, self._control)
        with Connection(os.dup(self._control.fileno())) as connection:
            connection.send(self._prepare)
        return self._control


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    process.kill()
    process.wait()
    control.close()
