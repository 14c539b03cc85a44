"""What a configuration says of RoPE. Anything unsupported raises ValueError with its name."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from shoal.services.engine.spec import Llama3Scaling, YarnScaling

_OF_ANY = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_NUMBERS = {
    "default": set(),
    "llama3": {field.name for field in fields(Llama3Scaling)},
    "yarn": {
        "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow",
    },
}  # fmt: skip


def turned_channels(config: Any, head_dim: int, may_be_part: bool) -> int:
    """Of each head."""
    share = config.rope_parameters.get("partial_rotary_factor")
    if share is None or share == 1:
        return head_dim
    is_possible = type(share) is float and 0 < share < 1 and int(share * head_dim) % 2 == 0
    if not (may_be_part and is_possible and int(share * head_dim)):
        raise ValueError(f"partial_rotary_factor of {share!r}")
    return int(share * head_dim)


def read_positions(config: Any, turned: int) -> tuple[int, Llama3Scaling | YarnScaling | None]:
    """The context in tokens, and the scaling."""
    rope, context = config.rope_parameters, config.max_position_embeddings
    kind = rope.get("rope_type", "default")
    if kind not in _NUMBERS:
        raise ValueError(f"RoPE scaling {kind!r}; Shoal runs 'llama3' and 'yarn'")
    given = {name: value for name, value in rope.items() if value is not None}
    for name in sorted(given.keys() - _OF_ANY - _NUMBERS[kind] - {"truncate"}):
        raise ValueError(f"{name} in RoPE scaling {kind!r}")
    for name in sorted(given.keys() & {"rope_theta", *_NUMBERS[kind]}):
        if type(given[name]) not in (int, float) or not 0 < given[name] < math.inf:
            raise ValueError(f"RoPE {name} of {given[name]!r}")
    if kind == "default":
        return context, None
    if kind == "llama3":
        return context, Llama3Scaling(*(rope[field.name] for field in fields(Llama3Scaling)))
    trained = given.get("original_max_position_embeddings", context)
    factor = given.get("factor", context / trained)
    # Qwen's instructions for YaRN add the scaling, and leave max_position_embeddings as it was.
    return max(context, int(factor * trained)), _yarn(given, factor, trained, turned)


def _yarn(given: Mapping[str, Any], factor: float, trained: int, turned: int) -> YarnScaling:
    def pair_making(turns: float) -> float:
        """So many, over the length that the model was trained on."""
        return turned / 2 * math.log(trained / (2 * math.pi * turns), given["rope_theta"])

    kept, slowed = pair_making(given.get("beta_fast", 32)), pair_making(given.get("beta_slow", 1))
    if given.get("truncate", True):
        kept, slowed = math.floor(kept), math.ceil(slowed)
    lengthening = given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return YarnScaling(factor, max(kept, 0), min(slowed, turned - 1), lengthening**2)
