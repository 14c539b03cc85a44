"""Granite 3, dense or with experts: a Llama with four constant multipliers."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models.common import common_shape, read_chosen_experts, read_positive
from shoal.services.engine.spec import ExpertSpec, ModelSpec

ARCHITECTURES = {"GraniteForCausalLM": "granite", "GraniteMoeForCausalLM": "granitemoe"}
SETTINGS = {"attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"}


def describe(config: Any) -> ModelSpec:
    """Divides the hidden states by the residual multiplier, so that no layer has to apply it.

    Only RMSNorms read the hidden states, and they give the same result with a larger epsilon.
    """
    spec, residual = common_shape(config), read_positive(config, "residual_multiplier")
    experts = None
    if config.model_type == "granitemoe":
        layers, count = frozenset(range(spec.layers)), config.num_local_experts
        chosen = read_chosen_experts(config, count)
        experts = ExpertSpec(layers, count, chosen, spec.intermediate, normalised=True)
    return replace(
        spec,
        norm_eps=spec.norm_eps / residual**2,
        embedding_scale=read_positive(config, "embedding_multiplier") / residual,
        query_scale=read_positive(config, "attention_multiplier") * spec.head_dim**0.5,
        logit_scale=1 / read_positive(config, "logits_scaling"),
        experts=experts,
    )
