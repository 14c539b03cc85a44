"""Defines the flags that several commands share. A setting's flag is made from its definition."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from shoal.loadtest.generator.targets import TBT_MULTIPLE, TTFT_MULTIPLE
from shoal.services.config import amounts
from shoal.services.config.loading import VARIABLES, listed, load_settings
from shoal.services.config.settings import FILE_ONLY, LISTS, Settings

if TYPE_CHECKING:
    from shoal.services.infra.tls import Tls

_METAVARS = {
    "decode_model": "MODEL",
    "prefill_tp": "N",
    "decode_tp": "N",
    "disk_cache": "DIR",
    "redis": "URL",
    "otlp_endpoint": "URL",
    "recipes": "NAME,NAME",
    "media_origins": "URL,URL",
    "admin_key_sha256": "HEX,HEX",
    **dict.fromkeys(("tls_cert", "tls_key", "tls_client_ca"), "FILE"),
}


def add_model(parser: ArgumentParser) -> None:
    """Adds MODEL and --config."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=_help("model"))
    parser.add_argument("--config", type=Path, metavar="FILE", help="settings, in YAML")


def add_files(parser: Any, flag: str, meaning: str) -> None:
    """Adds a flag that takes several files, and may be repeated."""
    parser.add_argument(flag, type=Path, nargs="+", action="extend", metavar="FILE", help=meaning)


def add_targets(parser: Any) -> None:
    """Adds the two latency targets."""
    for flag, meaning, multiple in (
        ("--ttft-target-s", "time to first token", TTFT_MULTIPLE),
        ("--tbt-target-s", "a request's mean time between tokens", TBT_MULTIPLE),
    ):
        help_text = f"{meaning} (default: {multiple} times that of a lone request)"
        parser.add_argument(flag, type=duration(above_zero), metavar="S", help=help_text)


def add_settings(parser: Any, names: Collection[str] | None = None) -> None:
    """Adds flags for the named settings, or else for all of them, with MODEL and --config."""
    if names is None:
        add_model(parser)
        names = [name for name in Settings.model_fields if name not in ("model", *FILE_ONLY)]
    for name in names:
        kind = Settings.model_fields[name].annotation
        options: dict[str, Any] = {"metavar": _METAVARS.get(name, name.rpartition("_")[2].upper())}
        if get_origin(kind) is Literal:
            options = {"choices": get_args(kind), "type": type(get_args(kind)[0])}
        elif kind is bool:
            options = {"action": BooleanOptionalAction}
        elif name in LISTS:
            options |= {"type": listed, "action": "extend"}
        parser.add_argument(f"--{name.replace('_', '-')}", help=_help(name), **options)


def settings_from(arguments: Namespace, **fixed: Any) -> Settings:
    """Loads the settings from --config, the environment and the flags. `fixed` overrides them."""
    given = {name: getattr(arguments, name, None) for name in Settings.model_fields}
    return load_settings(getattr(arguments, "config", None), given | fixed, os.environ)


def some_settings(arguments: Namespace, names: Collection[str]) -> Settings:
    """Loads only the named settings, for a command that serves no model."""
    variables = {name: text for name, text in os.environ.items() if VARIABLES.get(name) in names}
    others = {"model": "any"} | {
        name: 0 for name in ("grpc_port", "http_port") if name not in names
    }
    return load_settings(
        None, others | {name: getattr(arguments, name) for name in names}, variables
    )


def add_service(parser: Any, names: Collection[str]) -> None:
    """Adds the flags that say how to reach a running service."""
    add_settings(parser, ["host", *names])
    parser.add_argument(
        "--tls", action="store_true", help="use TLS, as each of the next three does"
    )
    for flag, meaning in (
        ("--tls-ca", "trust this authority, in place of the public ones"),
        ("--tls-client-cert", "for a service that asks for a certificate"),
        ("--tls-client-key", "its private key"),
    ):
        parser.add_argument(flag, type=Path, metavar="FILE", help=meaning)


def tls_from(arguments: Namespace) -> "Tls | None":
    """Returns the client's TLS files, or None if no flag asks for TLS."""
    from shoal.services.infra.tls import Tls

    files = arguments.tls_ca, arguments.tls_client_cert, arguments.tls_client_key
    return Tls(*files) if arguments.tls or any(files) else None


def address(arguments: Namespace, port: str = "grpc_port") -> str:
    """Returns the service's HOST:PORT, for the port that this setting gives."""
    from shoal.services.infra.rpc import join_address

    settings = some_settings(arguments, ["host", port])
    return join_address(settings.host, getattr(settings, port))


def http_url(arguments: Namespace) -> str:
    return f"{'https' if tls_from(arguments) else 'http'}://{address(arguments, 'http_port')}"


def admin_key() -> str:
    return os.environ.get("SHOAL_ADMIN_KEY", "").strip()


def duration(check: Callable[[str], float]) -> Callable[[str], float]:
    """Lets a flag that takes seconds take 500ms or 2m too."""

    def read(text: str) -> float:
        try:
            amount = amounts.seconds(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from error
        return check(f"{amount:.12g}")

    return read


def positive(text: str) -> int:
    """Parses a whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def not_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of at least 0")


def above_zero(text: str) -> float:
    with suppress(ArgumentTypeError):
        if number := not_negative(text):
            return number
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def share(text: str) -> float:
    """Parses a number above 0 and at most 1."""
    if (number := above_zero(text)) > 1:
        raise ArgumentTypeError(f"{text!r} is more than 1; give a share, such as 0.9")
    return number


def _help(name: str) -> str:
    field = Settings.model_fields[name]
    has_default = not field.is_required() and field.default is not None
    return (
        f"{field.description} (default: {field.default})" if has_default else str(field.description)
    )
