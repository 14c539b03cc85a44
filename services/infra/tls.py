"""Sets up TLS on the public ports, from either end. Certificates and keys are PEM files."""

import logging
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.file_watcher import FileWatcher
from shoal.services.infra.files import read_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loaded:
    """Holds files that OpenSSL has accepted, since gRPC would not say what is wrong with them."""

    context: ssl.SSLContext
    authority: bytes | None
    chain: bytes | None
    key: bytes | None


def _load(context: ssl.SSLContext, ca: Path | None, cert: Path | None, key: Path | None) -> _Loaded:
    authority, chain, secret = (
        read_text(path).encode() if path else None for path in (ca, cert, key)
    )
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        if authority is not None:
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore") or " ")
    except (ssl.SSLError, ValueError) as error:
        raise ShoalError(f"{ca} holds no certificate in PEM form") from error
    if chain is not None and secret is not None:
        with open(os.memfd_create("pem"), "wb", buffering=0) as file:  # OpenSSL takes only a path
            file.write(chain + b"\n" + secret)
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
            except OSError as error:
                raise ShoalError(
                    f"{cert} and {key} are not a certificate and its unencrypted key, in PEM form"
                ) from error
    return _Loaded(context, authority, chain, secret)


@dataclass(frozen=True)
class Tls:
    """Gives a client's TLS files. With no `ca`, the usual public authorities are trusted."""

    ca: Path | str | None = None
    cert: Path | str | None = None  # these two are for a service that asks for a certificate
    key: Path | str | None = None

    def for_http(self) -> ssl.SSLContext:
        return self._loaded().context

    def for_grpc(self) -> grpc.ChannelCredentials:
        loaded = self._loaded()
        return grpc.ssl_channel_credentials(loaded.authority, loaded.key, loaded.chain)

    def _loaded(self) -> _Loaded:
        if bool(self.cert) != bool(self.key):
            raise ShoalError("a client certificate and its key must be given together")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not self.ca:
            context.load_default_certs()
        return _load(
            context, *(Path(path) if path else None for path in (self.ca, self.cert, self.key))
        )


def async_channel(address: str, tls: Tls | None) -> grpc.aio.Channel:
    """Opens an asyncio gRPC channel, with TLS if that is given."""
    if tls is None:
        return grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS)
    return grpc.aio.secure_channel(address, tls.for_grpc(), rpc.CHANNEL_OPTIONS)


class ServerTls:
    """Holds the gateway's TLS files.

    New connections get the files as they now are, so a renewal needs no restart.
    """

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self.is_mutual = client_ca is not None
        self._paths = client_ca, cert, key
        self._files = FileWatcher([path for path in self._paths if path])
        self._current = self._read()
        self.for_http = self._current.context
        self.for_http.sni_callback = self._use_current_context

    def for_grpc(self) -> grpc.ServerCredentials:
        in_use = self._current

        def renewed() -> Any:
            nonlocal in_use
            if in_use is self._current:
                return None
            in_use = self._current
            return _configuration(in_use)

        return grpc.dynamic_ssl_server_credentials(_configuration(in_use), renewed, self.is_mutual)

    async def keep_current(self) -> None:
        """Runs for ever, and reads the files again whenever they change."""
        await self._files.on_change(self._renew)

    def _read(self) -> _Loaded:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_TICKET  # or a client could outlast its authority
        context.num_tickets = 0
        if self.is_mutual:  # the routes that need one say so, and probes have none
            context.verify_mode = ssl.CERT_OPTIONAL
        return _load(context, *self._paths)

    def _renew(self) -> None:
        try:
            self._current = self._read()
            logger.warning("the TLS files have been read again")
        except ShoalError as error:
            logger.error("the TLS files stay as they were: %s", error)

    def _use_current_context(self, connection: Any, name: str | None, first: Any) -> None:
        connection.context = self._current.context


def _configuration(loaded: _Loaded) -> Any:
    assert loaded.key is not None
    assert loaded.chain is not None
    return grpc.ssl_server_certificate_configuration([(loaded.key, loaded.chain)], loaded.authority)
