"""Qwen3 with a mixture of experts in some or all of its layers."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.families import mistral
from shoal.services.engine.spec import ExpertSpec, ModelSpec

ARCHITECTURE, MODEL_TYPE = "Qwen3MoeForCausalLM", "qwen3_moe"


def describe(config: Any) -> ModelSpec:
    spec = replace(mistral.describe(config), head_norms=True)
    count, chosen, step = config.num_experts, config.num_experts_per_tok, config.decoder_sparse_step
    if not count:
        return spec
    if not 1 <= chosen <= count:
        raise ValueError(f"num_experts_per_tok of {chosen}, with {count} experts")
    if step < 1:
        raise ValueError(f"decoder_sparse_step of {step}")
    layers = frozenset(range(step - 1, spec.layers, step)).difference(config.mlp_only_layers)
    experts = ExpertSpec(layers, count, chosen, config.moe_intermediate_size, config.norm_topk_prob)
    return replace(spec, experts=experts)
