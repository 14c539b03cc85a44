"""Run the scheduler and workers on a Ray whose nodes have roles (for the Helm chart)."""

import asyncio
import os
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from shoal.cli import flags
from shoal.cli.signals import until_signalled
from shoal.services.config.authentication import key_digest
from shoal.services.config.loading import load_settings
from shoal.services.config.reloading import SettingsSource
from shoal.services.config.settings import Settings
from shoal.services.config.yaml_file import read_mapping
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text
from shoal.services.infra.logs import log_in_json
from shoal.services.scheduler.core.messages import ROLES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, metavar="FILE")
    parser.add_argument("--ray", required=True, metavar="HOST:PORT")
    parser.add_argument(
        "--keys",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="holds admin-key, and api-key-NAME for each tenant that has no key_sha256",
    )
    parser.add_argument(
        "--calibration-job", action="store_true", help="wait for one to recheck an old profile"
    )
    for role in ROLES:
        parser.add_argument(f"--{role}-cores", type=flags.positive, required=True, metavar="N")


def run(arguments: Namespace) -> None:
    source = SettingsSource(partial(_read, arguments), [arguments.config, arguments.keys])
    if source.settings.log_format == "json":
        log_in_json()

    from shoal.cli.profiles import profile_for
    from shoal.cluster.controller.service import run_controller

    cores = {role: getattr(arguments, f"{role}_cores") for role in ROLES}
    # The head's pod has neither the memory nor a GPU for trials.
    find_profile = partial(profile_for, source.settings, may_recheck=False)
    controller = partial(run_controller, source, cores, find_profile, arguments.calibration_job)
    asyncio.run(until_signalled(lambda until: controller()))


def _read(arguments: Namespace) -> Settings:
    """Reads the settings, with the keys that the chart mounts as files."""
    given, folder = read_mapping(arguments.config), arguments.keys
    tenants = {
        name: tenant
        if tenant and tenant.get("key_sha256")
        else (tenant or {}) | {"key_sha256": _digest(folder / f"api-key-{name}")}
        for name, tenant in (given.get("tenants") or {}).items()
    }
    overrides = {"ray": arguments.ray, "tenants": tenants}
    settings = load_settings(arguments.config, overrides, os.environ)
    admin_keys = [*(settings.admin_key_sha256 or ()), _digest(folder / "admin-key")]
    return settings.model_copy(update={"admin_key_sha256": admin_keys})


def _digest(path: Path) -> str:
    if not (key := read_text(path).strip()):
        raise ShoalError(f"{path} is empty")
    return key_digest(key)
