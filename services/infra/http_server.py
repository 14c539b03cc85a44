"""Sets up and runs Shoal's HTTP servers."""

import errno
import logging
import os
import resource
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError

LAST_WORDS_S = 0.5  # for telling open requests that the service is stopping
_BACKLOG = 4096


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Drops the traceback that aiohttp logs for each client that sends malformed HTTP."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


logger = logging.getLogger(__name__)
logger.addFilter(_is_our_fault)


def allow_many_connections() -> None:
    """Raises the limit on open files, which is often 1,024, since each connection takes one."""
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Binds a socket. If the port is taken, the error names the `flag` that chooses another."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError) as error:
        raise ShoalError(f"host: {host!r} is not an address or a known name") from error
    except OSError as error:
        where = rpc.join_address(host, port)
        if error.errno == errno.EADDRINUSE:
            raise ShoalError(f"port in use: {where}; choose another with {flag}") from error
        raise ShoalError(f"cannot listen on {where}: {os.strerror(error.errno or 0)}") from error


@asynccontextmanager
async def serve_http(
    application: web.Application, host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[str]:
    """Serves an application, and yields its URL."""
    with listen(host, port, "--http-port") as listener:
        runner = web.AppRunner(
            application,
            handler_cancellation=True,  # a client that leaves takes its request with it
            access_log=None,
            logger=logger,
            shutdown_timeout=LAST_WORDS_S,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
            address = rpc.join_address(host, listener.getsockname()[1])
            yield f"{'https' if tls else 'http'}://{address}"
        finally:
            await runner.cleanup()
