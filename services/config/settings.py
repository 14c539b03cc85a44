"""Defines a service's settings, from which its flags, variables and Helm schema are made."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from shoal.services.capacity.bounds import Counts, PoolBounds
from shoal.services.config.custom_recipes import RecipeFields, RecipeName
from shoal.services.config.tenants import (
    ONE_OR_SEVERAL,
    Digests,
    Section,
    TenantSettings,
    TierSettings,
)
from shoal.services.scheduler.core.chunking import MAX_BATCH
from shoal.services.scheduler.core.messages import Role
from shoal.services.scheduler.core.tenants import AUTO

FORMAT_VERSION = 1
MOST_WORKERS = 1024  # of each role
MOST_RANKS = 16  # of one worker
OF_TENANCY = ("tiers", "tenants")
FILE_ONLY = ("custom_recipes", *OF_TENANCY)
# These have commas, in a flag or a variable.
LISTS = ("recipes", "media_origins", "admin_key_sha256", "lora", "served_name")
OF_LISTENERS = ("host", "grpc_port", "http_port", "tls_cert", "tls_key", "tls_client_ca")
SET_BY_THE_CHART = (
    "model",
    "revision",
    "prefill",
    "decode",
    "prefill_tp",
    "decode_tp",
    "disk_cache",
    "ray",
    "redis",
    "allow_no_keys",
    *OF_LISTENERS,
)


class Settings(Section):
    """Holds a service's validated settings. Each field's description is its flag's help."""

    model: str = Field(min_length=1, description="a Hugging Face name or a folder")
    revision: str | None = Field(None, min_length=1, description="the hub's commit, tag or branch")
    served_name: Annotated[list[str] | None, ONE_OR_SEVERAL] = Field(
        None, min_length=1, description="further names for the model; replies carry the first"
    )
    lora: Annotated[list[str] | None, ONE_OR_SEVERAL] = Field(
        None, description="NAME=FOLDER of each LoRA adapter, which a request names as its model"
    )
    prefill: int = Field(1, ge=0, le=MOST_WORKERS, description="prefill workers")
    decode: int = Field(1, ge=1, le=MOST_WORKERS, description="decode workers")
    prefill_tp: int = Field(1, ge=1, le=MOST_RANKS, description="GPUs for each prefill worker")
    decode_tp: int = Field(1, ge=1, le=MOST_RANKS, description="GPUs for each decode worker")
    recipe: str = Field("balanced", description="for requests that name none; may be auto")
    recipes: Annotated[list[str] | None, ONE_OR_SEVERAL] = Field(
        None, min_length=1, description="offer only these recipes"
    )
    profile: Path | None = Field(None, description="a folder written by `shoal calibrate --out`")
    decode_model: str | None = Field(
        None, min_length=1, description="a narrow copy from `shoal slim`, to write every answer"
    )
    chat_template: str | None = Field(
        None, min_length=1, description="a Jinja file, or its text, in place of the model's own"
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="auto: a GPU if there is one"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto: the fastest on this hardware"
    )
    cache_dtype: Literal["auto", "int8", "fp8"] = Field(
        "auto", description="fp8: the whole cache in 8 bits; int8: only what is stored and sent"
    )
    transport: Literal["auto", "nixl", "grpc"] = Field(
        "auto", description="auto: NIXL where it works"
    )
    ray: str | None = Field(None, description="HOST:PORT of a running Ray, in place of a local one")
    redis: str | None = Field(None, repr=False, description="URL of a Redis for the prefix index")
    host: str = Field("127.0.0.1", min_length=1, description="the gateway's address")
    grpc_port: int = Field(50051, ge=0, le=65535, description="the gateway's gRPC port")
    http_port: int = Field(8000, ge=0, le=65535, description="the gateway's HTTP port")
    tls_cert: Path | None = Field(None, description="a certificate for both ports, in PEM form")
    tls_key: Path | None = Field(None, description="its private key")
    tls_client_ca: Path | None = Field(None, description="admit only clients that this has signed")
    admin_key_sha256: Digests | None = Field(None, description="of the keys for status and scale")
    allow_no_keys: bool = Field(False, description="listen beyond loopback with no tenants")
    media_origins: Annotated[list[str] | None, ONE_OR_SEVERAL] = Field(
        None, description="where images and videos may be fetched from"
    )
    otlp_endpoint: str | None = Field(None, description="URL of a collector of traces, over gRPC")
    log_format: Literal["text", "json"] = Field("text", description="json also logs each request")
    max_context: int | None = Field(None, ge=2, description="most tokens in prompt plus answer")
    cache_gib: float | None = Field(
        None, gt=0, le=2**20, description="each worker's cache, per rank"
    )
    host_cache_gib: float | None = Field(
        None, ge=0, le=2**20, description="host memory that each such cache spills to"
    )
    disk_cache: Path | None = Field(
        None, description="a folder that keeps prefixes across restarts"
    )
    disk_cache_gib: float = Field(
        16, gt=0, le=2**20, description="the most that it holds, for all its workers together"
    )
    disk_load: Literal["auto", "always"] = Field(
        "auto", description="auto: unless computing the prefix is quicker"
    )
    deepen_after_hits: int = Field(2, ge=0, description="hits that make a prefix hot; 0: never")
    deterministic: bool = Field(False, description="use no deepened or warm blocks at all")
    audit_share: float = Field(
        0.01, ge=0, le=1, description="share of answers that idle workers check against exact"
    )
    threads: int | None = Field(None, ge=1, le=1024, description="a worker's threads, per rank")
    block_size: Literal[16, 32, 64, 128] = Field(16, description="tokens in a block")
    chunk_tokens: int | None = Field(None, ge=1, description="prompt tokens in one step")
    max_batch: int | None = Field(None, ge=1, description="requests in one decode step")
    speculative_tokens: int = Field(
        7, ge=0, le=64, description="most tokens drafted for a request in one step; 0: none"
    )
    max_requests: int = Field(256, ge=1, description="requests admitted for each decode worker")
    short_prompt_tokens: int = Field(256, ge=0, description="the longest prompt with no handoff")
    handoff: Literal["auto", "always"] = Field("auto", description="auto: unless the link is slow")
    max_link_mb_s: float | None = Field(
        None, ge=0.1, description="most MB a second that each decode worker reads"
    )
    ttft_target_s: float | None = Field(None, gt=0, description="time to first token, for auto")
    tbt_target_s: float | None = Field(None, gt=0, description="time between tokens")
    request_timeout_s: float = Field(600, gt=0, le=86400, description="the longest a request takes")
    heartbeat_timeout_s: float = Field(
        10, ge=1, le=3600, description="the silence after which a process counts as frozen"
    )
    step_timeout_s: float = Field(300, ge=1, description="the longest one step of a worker takes")
    recovery_s: float = Field(60, ge=0, description="how long requests wait for a restart")
    drain_timeout_s: float = Field(30, ge=0, description="how long SIGTERM waits for requests")
    autoscale: bool = Field(False, description="resize the pools to meet both latency targets")
    max_workers: int | None = Field(
        None, ge=1, le=2 * MOST_WORKERS, description="of both kinds together, however scaled"
    )
    min_prefill: int = Field(1, ge=1, description="fewest prefill workers, for autoscale")
    min_decode: int = Field(1, ge=1, description="fewest decode workers, for autoscale")
    max_prefill: int = Field(
        MOST_WORKERS, ge=1, le=MOST_WORKERS, description="most prefill workers"
    )
    max_decode: int = Field(MOST_WORKERS, ge=1, le=MOST_WORKERS, description="most decode workers")
    scale_window_s: float = Field(
        600, ge=4, le=86400, description="the stretch of traffic that autoscale sizes for"
    )
    custom_recipes: dict[RecipeName, RecipeFields] = Field(default_factory=dict)
    tiers: dict[str, TierSettings] = Field(default_factory=dict)
    tenants: dict[str, TenantSettings] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _default_recipe_is_offered(cls, values: dict[str, Any]) -> dict[str, Any]:
        offered = values.get("recipes")
        offered = [offered] if isinstance(offered, str) else offered
        if offered and isinstance(offered, list) and "balanced" not in offered:
            return {"recipe": offered[0], **values}
        return values

    @model_validator(mode="before")
    @classmethod
    def _model_names_its_revision(cls, values: dict[str, Any]) -> dict[str, Any]:
        model, revision = values.get("model"), values.get("revision")
        if not (revision and isinstance(model, str)) or model.endswith(f"@{revision}"):
            return values
        return values | {"model": f"{model}@{revision}"}

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        names = {self.model, self.model.partition("@")[0], *(self.served_name or ())}
        if "" in (self.served_name or ()):
            raise ValueError("served_name: a name is empty")
        for entry in self.lora or ():
            name, _, folder = entry.partition("=")
            if not (name and folder):
                raise ValueError(f"lora: {entry!r} is not like NAME=FOLDER")
            if name in names:
                raise ValueError(f"lora: {name!r} already names the model or another adapter")
            names.add(name)
        if self.lora and self.decode_model:
            raise ValueError("lora: adapters cannot be used with a decode_model")
        return self

    @field_validator("otlp_endpoint")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        is_plain = parts.hostname and parts.port and parts.path in ("", "/") and not parts.username
        if url is not None and not (parts.scheme in ("http", "https") and is_plain):
            raise ValueError("give a URL such as http://collector:4317, with a port and no path")
        return url

    @field_validator("media_origins")
    @classmethod
    def _are_origins(cls, origins: list[str] | None) -> list[str] | None:
        for origin in origins or ():
            if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?/?", origin):
                raise ValueError(f"{origin!r} is not like https://images.example, with no path")
            urlsplit(origin).port  # noqa: B018  (it refuses one that is out of range)
        return origins

    @model_validator(mode="after")
    def _are_consistent(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key must be given together")
        if self.tls_client_ca and not self.tls_cert:
            raise ValueError("tls_client_ca needs tls_cert and tls_key")
        if self.recipes is not None and self.recipe not in (*self.recipes, AUTO):
            raise ValueError(f"recipe: {self.recipe!r} is not among recipes {self.recipes}")
        if self.grpc_port == self.http_port != 0:
            raise ValueError(f"grpc_port and http_port are both {self.grpc_port}")
        if self.disk_cache is not None and self.most_ranks > 1:
            raise ValueError("disk_cache cannot be used with a prefill_tp or decode_tp above 1")
        if "" in self.tiers:
            raise ValueError("tiers: a tier's name is empty")
        owners: dict[str, str] = {}
        for name, tenant in self.tenants.items():
            if not name:
                raise ValueError("tenants: a tenant's name is empty")
            if tenant.tier is not None and tenant.tier not in self.tiers:
                raise ValueError(f"tenants.{name}.tier: there is no tier {tenant.tier!r}")
            for key in tenant.key_sha256:
                if owners.setdefault(key, name) != name:
                    raise ValueError(f"tenants: {owners[key]} and {name} have the same key")
        return self

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        needed = "max_workers", "ttft_target_s", "tbt_target_s"
        if self.autoscale and (lacking := [name for name in needed if not getattr(self, name)]):
            raise ValueError(f"autoscale needs {' and '.join(lacking)}")
        if not self.bounds.allow(self.counts):
            raise ValueError(f"prefill {self.prefill} and decode {self.decode}: {self.bounds}")
        return self

    def batch_on(self, device: str) -> int:
        """Returns the most requests in a decode step. A worker on a small GPU may take fewer."""
        return self.max_batch or MAX_BATCH[device]

    @property
    def adapter_folders(self) -> dict[str, Path]:
        """Returns the folder of each LoRA adapter, by its name."""
        entries = (entry.partition("=") for entry in self.lora or ())
        return {name: Path(folder) for name, _, folder in entries}

    @property
    def counts(self) -> Counts:
        """Returns the workers of each role at the start."""
        return {"prefill": self.prefill, "decode": self.decode}

    @property
    def ranks(self) -> Counts:
        """Returns the tensor-parallel size of each role."""
        return {"prefill": self.prefill_tp, "decode": self.decode_tp}

    @property
    def most_ranks(self) -> int:
        return max(self.prefill_tp, self.decode_tp)

    @property
    def processes(self) -> int:
        """Returns the ranks of all the workers at the start."""
        return self.prefill * self.prefill_tp + self.decode * self.decode_tp

    @property
    def bounds(self) -> PoolBounds:
        """Returns the sizes that the pools may be scaled to.

        The autoscaler leaves a service with no prefill pool without one.
        """
        total = self.max_workers or 2 * MOST_WORKERS
        least: dict[Role, int] = {"prefill": 0, "decode": 1}
        most: dict[Role, int] = {"prefill": self.max_prefill, "decode": self.max_decode}
        if self.autoscale:
            least = {"prefill": self.min_prefill, "decode": self.min_decode}
            if not self.prefill:
                least["prefill"] = most["prefill"] = 0
        return PoolBounds(least, {role: min(count, total) for role, count in most.items()}, total)
