"""Decides which tenant a request belongs to, and who may see and change the service itself."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shoal.services.infra.errors import UnauthenticatedError
from shoal.services.scheduler.core.tenants import Tenant

ANYONE = ""
"""This names the one tenant of a service that has none configured."""


def key_digest(key: str) -> str:
    """Returns a key's SHA-256, as a tenant's `key_sha256` holds it."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


@dataclass(frozen=True)
class Access:
    """Holds the tenants and the keys. Keys are known only by their SHA-256, in hex."""

    tenants: Mapping[str, Tenant]
    tenant_of_key: Mapping[str, str]
    admin_keys: tuple[str, ...] = ()
    is_private: bool = False  # only this machine's users reach it, and they need no key

    @property
    def needs_keys(self) -> bool:
        return ANYONE not in self.tenants

    def tenant(self, authorization: str | None) -> Tenant:
        """Returns the tenant whose key is in this header, or raises UnauthenticatedError."""
        if not self.needs_keys:
            return self.tenants[ANYONE]
        digest = _matching(authorization, self.tenant_of_key, "an API key", "SHOAL_API_KEY")
        if digest is None:
            raise UnauthenticatedError("the API key is not known")
        return self.tenants[self.tenant_of_key[digest]]

    def is_admin_key(self, authorization: str | None) -> bool:
        """Tells whether this header holds one of the admin keys."""
        try:
            self.require_admin(authorization)
        except UnauthenticatedError:
            return False
        return bool(self.admin_keys)

    def require_admin(self, authorization: str | None) -> None:
        """Raises UnauthenticatedError unless this header may see and scale the service."""
        if self.admin_keys:
            if (
                _matching(authorization, self.admin_keys, "the admin key", "SHOAL_ADMIN_KEY")
                is None
            ):
                raise UnauthenticatedError("the admin key is wrong")
        elif not self.is_private:
            raise UnauthenticatedError(
                "this needs the admin key, and the service has none; "
                "give it SHOAL_ADMIN_KEY or admin_key_sha256"
            )


@dataclass
class Authenticator:
    """Holds the current `Access`, which is replaced whenever the keys are read again."""

    access: Access


def _matching(
    authorization: str | None, digests: Iterable[str], what: str, variable: str
) -> str | None:
    """Returns the digest of the header's key, if it is among these.

    Every digest is compared in full, so the time that this takes says nothing about any.
    """
    scheme, _, key = (authorization or "").strip().partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise UnauthenticatedError(
            f'{what} is needed, as "Authorization: Bearer KEY"; shoal takes it from ${variable}'
        )
    given = key_digest(key.strip())
    matches = [digest for digest in digests if hmac.compare_digest(digest, given)]
    return matches[0] if matches else None
