"""Checks tiers against the recipes on offer, and makes what the gateway and scheduler use."""

import math
import os

from shoal.services.config.authentication import ANYONE, Access, key_digest
from shoal.services.config.exposure import is_loopback, require_guard
from shoal.services.config.settings import Settings
from shoal.services.config.tenants import TierSettings
from shoal.services.engine.hardware.memory import GIB
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.tenants import AUTO, Tenant, Tier


def plan_tiers(settings: Settings, profile: Profile) -> dict[str, Tier]:
    """Resolves every tier, with the default one under the empty name."""
    offered, given = most_exact_first(profile), {"": TierSettings(), **settings.tiers}
    return {name: _tier(name, tier, settings, offered) for name, tier in given.items()}


def plan_access(settings: Settings, profile: Profile) -> Access:
    """Resolves the tenants and their keys, with the admin key from the environment too."""
    require_guard(settings)
    tiers = plan_tiers(settings, profile)
    tenants = {
        name: Tenant(name, tiers[tenant.tier or ""], tenant.cache_group)
        for name, tenant in settings.tenants.items()
    }
    keys = {key: name for name, tenant in settings.tenants.items() for key in tenant.key_sha256}
    admin_keys = list(settings.admin_key_sha256 or ())
    if admin_key := os.environ.get("SHOAL_ADMIN_KEY", "").strip():
        admin_keys.append(key_digest(admin_key))
    if shared := next((keys[key] for key in admin_keys if key in keys), None):
        raise ShoalError(f"tenants.{shared}: its key is also an admin key")
    return Access(
        tenants or {ANYONE: Tenant(ANYONE, tiers[""])},
        keys,
        tuple(admin_keys),
        is_private=not tenants and is_loopback(settings.host),
    )


def most_exact_first(profile: Profile) -> list[str]:
    """Orders the recipes by measured KL. Any that was not measured goes last, the deeper first."""

    def loss(name: str) -> tuple[bool, float, float]:
        recipe, quality = profile.recipes[name], profile.quality.get(name)
        lossy = recipe.form != EXACT.form
        return lossy, quality.kl if quality and lossy else math.inf, -(recipe.split or math.inf)

    return sorted(profile.recipes, key=loss)


def _tier(name: str, tier: TierSettings, settings: Settings, offered: list[str]) -> Tier:
    for recipe in tier.recipes or ():
        if recipe not in offered:
            raise ShoalError(
                f"tiers.{name}.recipes: unknown recipe {recipe!r}; choose from {', '.join(offered)}"
            )
    allowed = tuple(recipe for recipe in offered if tier.recipes is None or recipe in tier.recipes)
    if tier.recipe not in (None, AUTO, *allowed):
        raise ShoalError(
            f"tiers.{name}.recipe: {tier.recipe!r} is not {AUTO} or one of {', '.join(allowed)}"
        )
    inherited = settings.recipe if settings.recipe in (AUTO, *allowed) else allowed[0]
    return Tier(
        recipes=allowed,
        default_recipe=tier.recipe or inherited,
        priority=tier.priority,
        ttft_target_s=tier.ttft_target_s or settings.ttft_target_s,
        tbt_target_s=tier.tbt_target_s or settings.tbt_target_s,
        prompt_tokens_per_minute=tier.prompt_tokens_per_minute,
        output_tokens_per_minute=tier.output_tokens_per_minute,
        cache_bytes=None if tier.cache_gib is None else int(tier.cache_gib * GIB),
        name=name,
    )
