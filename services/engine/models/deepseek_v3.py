"""DeepSeek-V3 and models of its shape: latent attention, and experts that are routed as GLM's."""

import math
from dataclasses import replace
from typing import Any

from shoal.services.engine.models.common import common_shape, read_positive
from shoal.services.engine.models.glm4_moe import read_experts
from shoal.services.engine.spec import LatentSpec, ModelSpec

ARCHITECTURES = {"DeepseekV3ForCausalLM": "deepseek_v3"}

# The makers' own code has other values of these, and `transformers` does not look at them.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def describe(config: Any) -> ModelSpec:
    """Leaves out the layer for multi-token prediction, which follows the last one."""
    for name, assumed in _ASSUMED.items():
        if getattr(config, name, assumed) != assumed:
            raise ValueError(f"{name} of {getattr(config, name)!r}")
    rank, plain_dim, rope_dim, value_dim = (int(read_positive(config, name)) for name in _SIZES)
    if rank % 2 or rope_dim % 2 or rope_dim > rank:
        raise ValueError(f"kv_lora_rank of {rank}, with qk_rope_head_dim of {rope_dim}")
    rope, score_scale = _without_mscales(config.rope_parameters)
    is_interleaved, head_dim = bool(config.rope_interleave), (rank + rope_dim) // 2
    return replace(
        common_shape(config, rope=rope),  # whose head_dim is that of RoPE
        kv_heads=1,
        head_dim=head_dim,
        unrotated_dim=head_dim - rope_dim,
        # Attention divides by the root of a latent query's width, and not of the head's own.
        query_scale=score_scale * math.sqrt((rank + rope_dim) / (plain_dim + rope_dim)),
        latent=LatentSpec(config.q_lora_rank, rank, plain_dim, rope_dim, value_dim, is_interleaved),
        experts=read_experts(config),
    )


def _without_mscales(given: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Returns YaRN's usual settings for DeepSeek's own, and a factor for all attention scores."""
    rope = dict(given)
    if rope.get("rope_type") != "yarn":
        return rope, 1.0
    on_rope, on_all = rope.pop("mscale", None), rope.pop("mscale_all_dim", None)
    if not on_all:
        return rope, 1.0
    if not all(type(value) in (int, float) for value in (on_rope or 0, on_all, rope.get("factor"))):
        raise ValueError("factor, mscale or mscale_all_dim in RoPE scaling 'yarn'")
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if on_rope and rope.get("attention_factor") is None:
        rope["attention_factor"] = (1 + on_rope * growth) / (1 + on_all * growth)
    return rope, (1 + on_all * growth) ** 2
