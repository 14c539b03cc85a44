"""Defines tiers and tenants, as the settings file gives them."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from shoal.services.config.amounts import in_unit_of

_SHA256_DIGITS = 64


def _one_or_several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _are_hashes(hashes: list[str]) -> list[str]:
    hashes = [text.strip().lower() for text in hashes]
    if any(len(text) != _SHA256_DIGITS or text.strip("0123456789abcdef") for text in hashes):
        raise ValueError("give the key's SHA-256, in 64 hex digits, and not the key itself")
    return hashes


ONE_OR_SEVERAL = BeforeValidator(_one_or_several)
Digests = Annotated[list[str], ONE_OR_SEVERAL, AfterValidator(_are_hashes)]


class Section(BaseModel):
    """Represents a group of settings that refuses unknown names, and takes amounts with units."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _as_written(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        # Or `priority: yes` would mean 1.
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("this is not a yes-or-no setting")
        return in_unit_of(name, value)


class TierSettings(Section):
    """Gives the priority, recipes, targets and quotas of a class of tenants."""

    priority: int = Field(default=0, ge=0, le=9)
    recipe: str | None = None
    recipes: Annotated[list[str] | None, ONE_OR_SEVERAL] = Field(default=None, min_length=1)
    ttft_target_s: float | None = Field(default=None, gt=0)
    tbt_target_s: float | None = Field(default=None, gt=0)
    prompt_tokens_per_minute: int | None = Field(default=None, ge=1)
    output_tokens_per_minute: int | None = Field(default=None, ge=1)
    cache_gib: float | None = Field(default=None, ge=0, le=2**20)


class TenantSettings(Section):
    """Gives a tenant's keys, its tier and the group that it shares cached blocks with."""

    key_sha256: Digests = Field(min_length=1)
    tier: str | None = None
    cache_group: str | None = Field(default=None, min_length=1)
