"""Serve a model over gRPC and HTTP."""

import asyncio
from argparse import ArgumentParser, Namespace
from functools import partial

from shoal.cli import flags
from shoal.cli.signals import until_signalled
from shoal.services.infra.logs import log_in_json, tell


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_settings(parser)


def run(arguments: Namespace) -> None:
    from shoal.services.config.reloading import SettingsSource

    watched = [arguments.config] if arguments.config else []
    source = SettingsSource(partial(flags.settings_from, arguments), watched)
    settings = source.settings
    if settings.log_format == "json":
        log_in_json()

    from shoal.cluster.connection import own_address_toward
    from shoal.services.config.exposure import require_guard, server_tls
    from shoal.services.infra.http_server import listen
    from shoal.services.scheduler.index.choice import check_redis

    # Whatever can be refused at once is, ahead of minutes of downloading and calibrating.
    require_guard(settings)
    server_tls(settings)
    listen(settings.host, settings.grpc_port, "--grpc-port").close()
    listen(settings.host, settings.http_port, "--http-port").close()
    if settings.ray is not None:
        own_address_toward(settings.ray)
    if settings.redis is not None:
        asyncio.run(check_redis(settings.redis))
    tell(f"Loading {settings.model}")

    from shoal.cli.profiles import profile_for
    from shoal.cluster.service import run_service
    from shoal.services.config.plan import require_servable
    from shoal.services.config.tenancy import plan_access
    from shoal.services.engine.weights.checkpoint import open_checkpoint
    from shoal.services.infra.reaper import reaping_descendants

    checkpoint = open_checkpoint(settings.model)
    require_servable(settings, checkpoint)
    with reaping_descendants():
        profile = profile_for(settings, checkpoint)
        plan_access(settings, profile)
        tell(f"Starting {settings.prefill} prefill and {settings.decode} decode workers")
        asyncio.run(until_signalled(partial(run_service, source, checkpoint, profile)))
