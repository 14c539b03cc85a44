"""GLM-4.5 and 4.6: RoPE on half of each head, and experts with a shared one and sigmoid routing."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models.common import common_shape, read_chosen_experts, read_positive
from shoal.services.engine.spec import ExpertSpec, ModelSpec, SigmoidRouting

ARCHITECTURES = {"Glm4MoeForCausalLM": "glm4_moe"}


def describe(config: Any) -> ModelSpec:
    """Leaves out the layer for multi-token prediction, which follows the last one."""
    spec = common_shape(config, allow_partial_rope=True)
    return replace(spec, head_norms=config.use_qk_norm, experts=read_experts(config))


def read_experts(config: Any) -> ExpertSpec:
    count, groups, chosen_groups = config.n_routed_experts, config.n_group, config.topk_group
    chosen = read_chosen_experts(config, count)
    if not groups or groups < 1 or count % groups or count < 2 * groups:
        raise ValueError(f"n_group of {groups}, with {count} experts")
    if not chosen_groups or not chosen * groups / count <= chosen_groups <= groups:
        raise ValueError(f"topk_group of {chosen_groups}, with n_group of {groups}")
    return ExpertSpec(
        layers=frozenset(range(config.first_k_dense_replace, config.num_hidden_layers)),
        count=count,
        chosen=chosen,
        intermediate=config.moe_intermediate_size,
        normalised=bool(config.norm_topk_prob),
        shared_intermediate=config.n_shared_experts * config.moe_intermediate_size,
        sigmoid_routing=SigmoidRouting(
            groups, chosen_groups, read_positive(config, "routed_scaling_factor")
        ),
    )
