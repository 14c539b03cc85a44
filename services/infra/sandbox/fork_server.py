"""The program that loads what jobs need, once, and then forks a process for each sandbox.

It has no threads, so forking is safe, and takes a few milliseconds. The kernel enforces a budget,
since native code cannot be interrupted from Python. Any job past one ends its process.
"""

import fcntl
import gc
import os
import resource
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from shoal.services.infra.errors import ShoalError

_MOST_GROWTH_KIB = 32 * 1024  # beyond which a process is not used again, so its memory returns


def main(descriptor: int) -> None:
    """Serves until the other end of the socket is closed, or its process has died."""
    control = socket.socket(fileno=descriptor)
    with Connection(os.dup(descriptor)) as connection:
        state = connection.recv()()
    gc.freeze()  # or a collection in a child would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then leaves no zombies
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            try:
                control.close()
                _confine(lifeline=descriptors[1])
                _run_jobs(Connection(descriptors[0]), state)
            finally:
                os._exit(0)
        for inherited in descriptors:
            os.close(inherited)


def _confine(lifeline: int) -> None:
    """Makes this process end with its parent or its budget, and leave nothing behind."""
    # When the pipe's other end is closed, the kernel sends SIGIO, which ends this process.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    for number in (signal.SIGIO, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # if the machine runs out of memory, this goes before any worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a library's crash message may quote a request


def _run_jobs(connection: Connection, state: Any) -> None:
    """Replies to each job with its result, its error, and whether this process can be reused."""
    size, peak_kib, niceness = psutil.Process().memory_info().vms, _peak_kib(), os.nice(0)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    connection.send_bytes(b"")
    while True:
        job, cpu_s, memory_bytes = connection.recv()
        limit = size + memory_bytes
        limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        result, error = _outcome(job, state)
        signal.setitimer(signal.ITIMER_PROF, 0)
        is_fresh = _peak_kib() - peak_kib <= _MOST_GROWTH_KIB and os.nice(0) == niceness
        connection.send((result, error, is_fresh))
        del job, result, error


def _outcome(job: Any, state: Any) -> tuple[Any, Exception | None]:
    try:
        return job(state), None
    except MemoryError:
        raise
    except ShoalError as error:
        return None, error
    except Exception:  # a bug of ours, whose own type may not pickle
        return None, RuntimeError(traceback.format_exc())


def _peak_kib() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak // 1024 if sys.platform == "darwin" else peak


if __name__ == "__main__":
    main(int(sys.argv[1]))
