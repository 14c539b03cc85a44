"""Runs the `shoal` command. Subcommands import torch only when they run, so that help is quick."""

import io
import logging
import os
import re
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from shoal import __version__
from shoal.cli import (
    bench,
    calibrate,
    controller,
    demo,
    eval,
    gateway,
    generate,
    loadtest,
    plan,
    report,
    scale,
    serve,
    slim,
    status,
    tune,
)
from shoal.cli.table import printable
from shoal.services.infra.errors import ShoalError, nearest
from shoal.services.infra.logs import tell

_COMMANDS = (
    serve, generate, status, scale, plan, calibrate, eval, slim, loadtest, tune, report, bench,
    demo, controller, gateway,
)  # fmt: skip
_VLLM_FLAGS = {
    "--port": "--http-port",
    "--max-model-len": "--max-context",
    "--served-model-name": "--served-name",
    "--lora-modules": "--lora",
    "--max-num-seqs": "--max-batch",
    "--max-num-batched-tokens": "--chunk-tokens",
    "--ssl-certfile": "--tls-cert",
    "--ssl-keyfile": "--tls-key",
    "--api-key": "--config",  # whose tenants have the keys
}
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Libraries must neither call home nor talk over our one-line errors.
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "NONE",
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"shoal: {message} (see `{self.prog} --help`)\n")


def _interrupt(*_: object) -> NoReturn:
    """Unwinds at the first signal, so that children are stopped. A second ends us at once."""
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """Reads a command line, or exits with status 2 if it is malformed."""
    parser = _Parser(prog="shoal", description="Serve language models with cheap prefill.")
    parser.add_argument("--version", action="version", version=f"shoal {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        # An abbreviation that works today could become ambiguous with the next flag.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        known = re.findall(r"--[\w-]+", arguments.parser.format_usage())
        flag = unknown[0].partition("=")[0]
        meant = _VLLM_FLAGS[flag] if _VLLM_FLAGS.get(flag) in known else flag
        hint = nearest(meant, known) if flag.startswith("-") else ""
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    arguments = parse_arguments(argv)
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in _ENDING_SIGNALS:
        signal.signal(number, _interrupt)
    try:
        arguments.run(arguments)
    except ShoalError as error:
        tell(f"shoal: {printable(str(error))}", logging.ERROR)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
