"""Checks who can reach the gateway's ports, which can be done before the model is loaded."""

import ipaddress

from shoal.services.config.settings import Settings
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.tls import ServerTls


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_guard(settings: Settings) -> None:
    """Refuses to listen beyond loopback with no authentication, unless that is allowed."""
    guards = settings.tenants, settings.tls_client_ca, settings.allow_no_keys
    if not (is_loopback(settings.host) or any(guards)):
        raise ShoalError(
            f"host: anyone who reaches {settings.host} could use this service; "
            "list tenants with keys in --config, or give --allow-no-keys"
        )


def server_tls(settings: Settings) -> ServerTls | None:
    """Loads the gateway's TLS files, or returns None if it has none."""
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    return ServerTls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
