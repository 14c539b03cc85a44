"""Finds the server that a load goes to, with its model, its context and its status."""

import json
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from shoal import admin
from shoal.loadtest.generator.callers import CallOptions
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.tls import Tls

_TIMEOUT_S = 10


@dataclass(frozen=True)
class TargetServer:
    """Describes the server under test."""

    address: str  # a URL, or HOST:PORT for gRPC
    status_url: str | None = None  # if it is a Shoal service
    model: str = ""
    context: int | None = None
    tls: Tls | None = None
    admin_key: str = field(default="", repr=False)

    def status(self) -> dict[str, Any] | None:
        """Returns the status of a Shoal service, or None if it cannot be read."""
        with suppress(ShoalError):
            if self.status_url:
                return admin.status(self.status_url, self.admin_key, self.tls)
        return None


def shoal_server(grpc_address: str, url: str | None, options: CallOptions) -> TargetServer:
    """Describes a Shoal service that is called over gRPC, from its HTTP port if that is known."""
    listed = openai_server(url, options, "--host") if url else None
    if listed is None or listed.status_url is None:
        return TargetServer(grpc_address)
    return replace(listed, address=grpc_address)


def openai_server(url: str, options: CallOptions, flag: str = "--url") -> TargetServer:
    """Describes the server at a URL, with the first model that it lists unless one is named."""
    try:
        parts = urlsplit(url)
        plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        plain = False
    if not plain or parts.scheme not in ("http", "https") or "@" in parts.netloc:
        raise ShoalError(
            f"{flag}: give one such as http://127.0.0.1:8000, with no password or query"
        )
    url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    headers = options.headers(next(iter(options.keys), ""))
    with suppress(OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError):
        request = urllib.request.Request(f"{url}/v1/models", headers=headers)
        with admin.direct_opener(options.tls).open(request, timeout=_TIMEOUT_S) as response:
            models = json.load(response)["data"]
        model = {model["id"]: model for model in models}[options.model or models[0]["id"]]
        status_url = url if model.get("owned_by") == "shoal" else None
        context = int(model.get("max_model_len") or 0) or None
        return TargetServer(url, status_url, str(model["id"]), context, options.tls)
    return TargetServer(url, model=options.model)
