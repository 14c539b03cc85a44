"""Starts processes in milliseconds, by forking them from one that has imported the slow libraries.

A new interpreter takes about five seconds to import torch and `transformers`.
"""

import multiprocessing
import os
import sys
from functools import cache
from multiprocessing import forkserver, reduction
from unittest import mock

import psutil

from shoal.cli.main import _QUIET

# Ray is not among them, since it reads the command's own variables as it is imported.
_PRELOADED = [
    "shoal.cli.main",
    "shoal.cluster.service",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
    __name__,
]


class Forked(psutil.Process):
    """Calls a function in a new process and session, and exits with the status that it returns.

    `files` become its standard input, output and error. Where one is None, it shares ours.
    """

    def __init__(self, function, *arguments, files=(None, None, None), variables=None):
        descriptors = [
            _Descriptor(number if file is None else file.fileno())
            for number, file in enumerate(files)
        ]
        call = function, arguments, descriptors, os.environ | (variables or {})
        self._process = _context().Process(target=_run, args=call)
        self._process.start()
        super().__init__(self._process.pid)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise psutil.TimeoutExpired(timeout, self.pid)
        return self.poll()

    def kill(self):
        """Does nothing if the process has already ended."""
        self._process.kill()


class _Descriptor:
    """An open file that a new process unpickles as the number of its own copy."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _detach, (reduction.DupFd(self._number),)


def _detach(duplicate):
    return duplicate.detach()


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    with mock.patch.dict(os.environ, _QUIET | paths):
        forkserver.ensure_running()
    return context


def _run(function, arguments, descriptors, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.exit(function(*arguments))
