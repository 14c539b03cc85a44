"""Reads a configuration's RoPE settings. Anything unsupported raises ValueError with its name."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from shoal.services.engine.spec import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling

_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {field.name for field in fields(Llama3Scaling)},
    "yarn": {
        "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow",
    },
}  # fmt: skip


def read_rotary_dim(rope: Mapping[str, Any], head_dim: int, allow_partial: bool) -> int:
    """Returns how many of each head's channels RoPE rotates."""
    fraction = rope.get("partial_rotary_factor")
    if fraction is None or fraction == 1:
        return head_dim
    is_valid = type(fraction) is float and 0 < fraction < 1 and int(fraction * head_dim) % 2 == 0
    if not (allow_partial and is_valid and int(fraction * head_dim)):
        raise ValueError(f"partial_rotary_factor of {fraction!r}")
    return int(fraction * head_dim)


def read_context_and_scaling(
    rope: Mapping[str, Any], context: int, rotary_dim: int
) -> tuple[int, RopeScaling | None]:
    """Returns the context length in tokens, which YaRN may extend, and any RoPE scaling."""
    kind = rope.get("rope_type", "default")
    if kind not in _KEYS_BY_TYPE:
        raise ValueError(f"RoPE scaling {kind!r}; Shoal runs 'linear', 'llama3' and 'yarn'")
    settings = {name: value for name, value in rope.items() if value is not None}
    for name in sorted(settings.keys() - _COMMON_KEYS - _KEYS_BY_TYPE[kind] - {"truncate"}):
        raise ValueError(f"{name} in RoPE scaling {kind!r}")
    for name in sorted(settings.keys() & {"rope_theta", *_KEYS_BY_TYPE[kind]}):
        if type(settings[name]) not in (int, float) or not 0 < settings[name] < math.inf:
            raise ValueError(f"RoPE {name} of {settings[name]!r}")
    if kind == "default":
        return context, None
    if kind == "linear":
        return context, LinearScaling(rope["factor"])
    if kind == "llama3":
        return context, Llama3Scaling(*(rope[field.name] for field in fields(Llama3Scaling)))
    original = settings.get("original_max_position_embeddings", context)
    factor = settings.get("factor", context / original)
    # Qwen's instructions for YaRN add the scaling, and leave max_position_embeddings as it was.
    scaling = _yarn(settings, factor, original, rotary_dim)
    return max(context, int(factor * original)), scaling


def _yarn(
    settings: Mapping[str, Any], factor: float, original: int, rotary_dim: int
) -> YarnScaling:
    def correction_dim(rotations: float) -> float:
        """Returns the pair of channels that rotates so many times over the original context."""
        ratio = original / (2 * math.pi * rotations)
        return rotary_dim / 2 * math.log(ratio, settings["rope_theta"])

    low = correction_dim(settings.get("beta_fast", 32))
    high = correction_dim(settings.get("beta_slow", 1))
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    mscale = settings.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return YarnScaling(factor, max(low, 0), min(high, rotary_dim - 1), mscale**2)
