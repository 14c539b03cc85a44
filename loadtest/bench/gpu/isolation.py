"""Runs each part of the GPU check in a process of its own, so that it fails alone.

A fault on a GPU ruins the rest of its process, and a kernel that hangs cannot be interrupted.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from shoal.loadtest.bench.gpu.results import Failure, Finding

Part = Callable[[], Iterable[Finding]]

_STOP_S = 60  # for a service to end its workers


def isolated(name: str, part: Part, limit_s: float) -> Iterator[Finding]:
    """Yields what the part does, and a failure if it raises, dies or runs out of time.

    The process is a fork, so the caller must not have started CUDA.
    """
    context, deadline_s = multiprocessing.get_context("fork"), time.monotonic() + limit_s
    findings, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(name, part, sender))
    child.start()
    sender.close()
    group = child.pid
    assert group is not None
    try:
        while findings.poll(max(deadline_s - time.monotonic(), 0)):
            if (finding := findings.recv()) is None:
                child.join(_STOP_S)
                return
            yield finding
        yield Failure(name, f"it did not end within {limit_s:g} s")
    except EOFError:
        child.join(_STOP_S)
        yield Failure(name, f"its process died, with status {child.exitcode}")
    finally:
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(group, ending)
            child.join(_STOP_S)


def _run(name: str, part: Part, sender: "Connection[Finding | None, None]") -> None:
    os.setsid()  # so that any service which it starts can be ended with it
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for finding in part():
            sender.send(finding)
    except (Exception, SystemExit):
        sender.send(Failure(name, traceback.format_exc()))
    except KeyboardInterrupt:
        return
    sender.send(None)
