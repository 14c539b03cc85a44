"""Qwen3 with a mixture of experts in some or all of its layers."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models import mistral
from shoal.services.engine.models.common import read_chosen_experts
from shoal.services.engine.spec import ExpertSpec, ModelSpec

ARCHITECTURES = {"Qwen3MoeForCausalLM": "qwen3_moe"}


def describe(config: Any) -> ModelSpec:
    return replace(mistral.describe(config), head_norms=True, experts=read_experts(config))


def read_experts(config: Any, shared_intermediate: int = 0) -> ExpertSpec | None:
    """Reads the experts' shape. Later families lack some settings, and behave as the defaults."""
    if not (count := getattr(config, "num_experts", 0)):
        return None
    chosen, step = read_chosen_experts(config, count), getattr(config, "decoder_sparse_step", 1)
    if step < 1:
        raise ValueError(f"decoder_sparse_step of {step}")
    layers = frozenset(range(step - 1, config.num_hidden_layers, step))
    return ExpertSpec(
        layers.difference(getattr(config, "mlp_only_layers", ())),
        count,
        chosen,
        config.moe_intermediate_size,
        getattr(config, "norm_topk_prob", True),
        shared_intermediate,
        shared_gate=shared_intermediate > 0,
    )
