"""Reads a running service's status and scales it, for Shoal's own commands. It is not public."""

import json
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from typing import Any

from shoal.services.infra.errors import ShoalError, UnavailableError, first_line
from shoal.services.infra.tls import Tls
from shoal.services.scheduler.core.messages import ROLES, Role

_TIMEOUT_S = 10


def authorization(key: str) -> dict[str, str]:
    """Returns the header that carries a key, or none for an empty key."""
    if not (key.isascii() and key.isprintable()):
        raise ShoalError("a key may hold only printable ASCII characters")
    return {"authorization": f"Bearer {key}"} if key else {}


def status(url: str, key: str = "", tls: Tls | None = None) -> dict[str, Any]:
    """Returns the reply to GET /status."""
    request = urllib.request.Request(f"{url}/status", headers=authorization(key))
    return _call(url, request, "workers", tls)


def scale(
    url: str, counts: Mapping[Role, int], key: str = "", tls: Tls | None = None
) -> dict[str, Any]:
    """Sets the numbers of workers, and returns the numbers that are now wanted."""
    body, headers = json.dumps(counts).encode(), authorization(key)
    request = urllib.request.Request(f"{url}/scale", body, headers, method="PUT")
    return _call(url, request, "decode", tls)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


def direct_opener(tls: Tls | None = None) -> urllib.request.OpenerDirector:
    """Returns an opener that uses no proxy and follows no redirect.

    Either could take a call, and its key, to an address that was not given.
    """
    secure = urllib.request.HTTPSHandler(context=tls.for_http() if tls else None)
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects, secure)


def _call(
    url: str, request: urllib.request.Request, expected: str, tls: Tls | None
) -> dict[str, Any]:
    not_shoal = ShoalError(f"{url} is not a Shoal service's HTTP address")
    try:
        with direct_opener(tls).open(request, timeout=_TIMEOUT_S) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        problem = f"{request.full_url} answered {error.code} {error.reason}"
        with error, suppress(ValueError, LookupError, TypeError, OSError, HTTPException):
            problem = json.load(error)["error"]["message"]
        raise ShoalError(problem) from error
    except OSError as error:
        reason = getattr(error, "reason", None) or first_line(error)
        hint = (
            "; if it has TLS, give --tls" if not tls and isinstance(error, ConnectionError) else ""
        )
        raise UnavailableError(f"the service at {url} is not answering ({reason}){hint}") from error
    except (ValueError, HTTPException) as error:
        raise not_shoal from error
    if not isinstance(reply, dict) or expected not in reply:
        raise not_shoal
    return reply


def is_settled(state: Mapping[str, Any]) -> bool:
    """Says whether a status shows just the workers that are wanted, all linked to each other."""
    wanted, workers = state["scaling"], state["workers"]
    found = Counter(worker["role"] for worker in workers)
    return (
        all(found[role] == wanted[role] for role in ROLES)
        and all(worker["responding"] and not worker["draining"] for worker in workers)
        and len(state["links"]) == wanted["prefill"] * wanted["decode"]
    )
