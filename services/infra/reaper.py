"""Ends the processes that this one has started, even if it is killed outright.

Ray's agents outlive their node by minutes, and a calibration would run to its end. So a small
process waits for a pipe from us to close, and then kills whatever has inherited a variable of ours.
That finds orphans too, which no longer have us as an ancestor.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def reaping_descendants() -> Iterator[None]:
    """Kills the processes that are started within the block, once it or this process has ended."""
    mark = f"STARTED_BY_SHOAL_{secrets.token_hex(8)}"
    command = [sys.executable, "-P", __file__, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        # Ray gives its processes titles, which would overwrite their environment in /proc.
        os.environ.update({mark: "1", "SPT_NOENV": "1"})
        try:
            yield
        finally:
            del os.environ[mark]


def _marked(mark: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if mark in (process.info["environ"] or ())]


def _reap(mark: str) -> None:
    sys.stdin.read()
    while processes := _marked(mark):  # one of them may have started another meanwhile
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)


if __name__ == "__main__":
    _reap(sys.argv[1])
