"""Run one gateway of a controller's service (for the Helm chart)."""

import asyncio
from argparse import ArgumentParser, Namespace
from functools import partial

from shoal.cli import flags
from shoal.cli.signals import until_signalled
from shoal.services.config.settings import OF_LISTENERS
from shoal.services.infra.logs import log_in_json

_SETTINGS = (*OF_LISTENERS, "log_format")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--controller", required=True, metavar="URL")
    flags.add_settings(parser, _SETTINGS)


def run(arguments: Namespace) -> None:
    settings = flags.some_settings(arguments, _SETTINGS)
    if settings.log_format == "json":
        log_in_json()

    from shoal.cluster.controller.remote_gateway import run_replica
    from shoal.services.gateway.server import Listeners

    listeners = Listeners.of(settings)
    asyncio.run(until_signalled(partial(run_replica, arguments.controller, listeners)))
