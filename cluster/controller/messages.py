"""What a controller tells the gateways that run apart from it. Both ends are of one release."""

import hashlib

from pydantic import BaseModel, ConfigDict

from shoal.services.config.authentication import Access
from shoal.services.config.plan import GatewayConfig
from shoal.services.scheduler.core.messages import Role

SECRET_HEADER = "Shoal-Secret"
RELEASE_HEADER = "Shoal-Release"


def secret_digest(secret: bytes) -> str:
    """Returns the cluster secret's hash, which can be sent in a header."""
    return hashlib.sha256(secret).hexdigest()


class Introduction(BaseModel):
    """All that a gateway needs to start, so that it needs no model, settings or Ray."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    gateway_config: GatewayConfig
    tokenizer_files: dict[str, bytes]


class ControllerState(BaseModel):
    """What may change while a service runs. Gateways poll for it."""

    model_config = ConfigDict(frozen=True)

    digest: str  # of the introduction
    scheduler: str | None  # its address, while it runs
    counts: dict[Role, int]
    autoscale: bool
    reason: str
    access: Access
