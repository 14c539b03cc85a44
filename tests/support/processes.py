"""The `shoal` command, run as users run it."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
import pytest

from support.services import Caller

SHOAL = [sys.executable, "-P", "-m", "shoal"]
TOOLS = Path(sys.prefix, "chart-tools")
_RUNNER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 12
_PORTS = cycle(range(20000, 32000)[_RUNNER::12])


def program(name):
    """One that `./dev test` installs. Without it, the test is skipped."""
    folders = [TOOLS / "bin", TOOLS.with_name("redis") / "bin", os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found or pytest.skip(f"{name} is not installed; see scripts/")


def shoal(*arguments, **options):
    command = [*SHOAL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=800, **options)


def free_ports(count):
    """None that the system hands out itself, or a server that starts sooner could take it."""
    return list(islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def alive(processes):
    return list(filter(_is_alive, processes))


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):  # it may end between the two looks
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def serving(*arguments, wrapper=(), **options):
    """Yields a Caller whose `child` is the process."""
    command = [*wrapper, *SHOAL, "serve", *map(str, arguments), "--grpc-port=0", "--http-port=0"]
    with psutil.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as child:
        try:
            ready = re.fullmatch(r"Ready: gRPC (\S+), HTTP (\S+)\n", child.stdout.readline())
            assert ready, "the service did not start"
            caller = Caller(ready[1], ready[2])
            caller.child = child
            with caller.channel:
                yield caller
        finally:
            if alive([child]):
                (child.children()[0] if wrapper else child).terminate()
                child.wait(60)
