"""Qwen3-Next: Gated DeltaNet layers between layers of gated attention, with a shared expert."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models.common import common_shape
from shoal.services.engine.models.qwen3_moe import read_experts
from shoal.services.engine.spec import ModelSpec, RecurrenceSpec

ARCHITECTURES = {"Qwen3NextForCausalLM": "qwen3_next"}

_SIZES = (
    "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim", "linear_conv_kernel_dim",
)  # fmt: skip


def describe(config: Any) -> ModelSpec:
    kinds = config.layer_types
    for kind in sorted(set(kinds) - {"linear_attention", "full_attention"}):
        raise ValueError(f"{kind!r} in layer_types")
    if kinds[-1] != "full_attention":
        raise ValueError("layer_types, whose last layer has no attention")
    if not getattr(config, "attn_output_gate", True):
        raise ValueError("attn_output_gate of false")
    for size in _SIZES:
        if getattr(config, size) < 1:
            raise ValueError(f"{size} of {getattr(config, size)}")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_value_heads, which is no multiple of linear_num_key_heads")
    layers = frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention")
    recurrence = RecurrenceSpec(layers, *(getattr(config, size) for size in _SIZES))
    return replace(
        common_shape(config, allow_partial_rope=True),
        head_norms=True,
        zero_centred_norms=True,
        gated_attention=True,
        experts=read_experts(config, getattr(config, "shared_expert_intermediate_size", 0)),
        recurrence=recurrence if layers else None,
    )
