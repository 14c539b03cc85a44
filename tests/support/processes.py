"""The `shoal` command, run as users run it."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryFile

import psutil
import pytest

from shoal.cli.main import main
from support.forking import Forked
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


def shoal(*arguments, input="", variables=None):
    """Runs the command to its end, in a forked process."""
    words = [*map(str, arguments)]
    with ExitStack() as stack:
        files = stdin, *outputs = [stack.enter_context(TemporaryFile("w+")) for _ in range(3)]
        stdin.write(input)
        stdin.seek(0)
        child = Forked(main, words, files=files, variables=variables)
        stack.callback(child.kill)
        status = child.wait(800)
        for file in outputs:
            file.seek(0)
        return subprocess.CompletedProcess(words, status, *(file.read() for file in outputs))


def unforked_shoal(*arguments, variables):
    """Runs the command in a new interpreter, for variables that are read only at its start."""
    command, environment = [*SHOAL, *map(str, arguments)], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, timeout=800, env=environment)


def free_ports(count):
    """None that the system hands out itself, or a server that starts sooner could take it."""
    return list(islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def facts(processes, fact):
    """Returns `fact(process)` by process, without those that end before they can be asked."""
    found = {}
    for process in processes:
        # Linux also denies access to the files of a process that is on its way out.
        with suppress(psutil.Error, OSError):
            found[process] = fact(process)
    return found


def user_s(process):
    return process.cpu_times().user


def alive(processes):
    def is_alive(process):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process, answer in facts(processes, is_alive).items() if answer]


def kill_all(processes):
    facts(processes, psutil.Process.kill)


def listening_ips(processes):
    """Returns the IP address of each socket on which one of the processes listens."""
    return [
        connection.laddr.ip.removeprefix("::ffff:")
        for connections in facts(processes, psutil.Process.net_connections).values()
        for connection in connections
        if connection.status == psutil.CONN_LISTEN
    ]


@contextmanager
def serving(*arguments, stderr=None, variables=None, wrapper=None):
    """Runs `shoal serve`, and yields a Caller whose `child` is the process.

    With a `wrapper`, even an empty one, that command starts a new interpreter in place of a fork.
    """
    words = ["serve", *map(str, arguments), "--grpc-port=0", "--http-port=0"]
    reading, writing = os.pipe()
    with open(reading) as stdout:
        with open(writing, "w") as pipe:
            if wrapper is None:
                child = Forked(main, words, files=(None, pipe, stderr), variables=variables)
            else:
                options = {"env": os.environ | (variables or {}), "start_new_session": True}
                command = [*wrapper, *SHOAL, *words]
                child = psutil.Popen(command, stdout=pipe, stderr=stderr, **options)
        try:
            ready = re.fullmatch(r"Ready: gRPC (\S+), HTTP (\S+)\n", stdout.readline())
            assert ready, "the service did not start"
            caller = Caller(ready[1], ready[2])
            caller.child = child
            with caller.channel:
                yield caller
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in child.children() if wrapper else [child]:
                    process.terminate()
            try:
                child.wait(60)
            except psutil.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                raise
