"""Llama 2 and 3, and models of their shape. Every other family starts from this description."""

from typing import Any

from shoal.services.engine.models.rope_config import read_context_and_scaling, read_rotary_dim
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"LlamaForCausalLM": "llama"}


def describe(config: Any) -> ModelSpec:
    if getattr(config, "sliding_window", None):
        raise ValueError("sliding_window, which a Llama does not have")
    return common_shape(config)


def common_shape(config: Any, allow_partial_rope: bool = False) -> ModelSpec:
    """Reads what all families share. A projection has a bias wherever the weights hold one."""
    if config.hidden_act != "silu":
        raise ValueError(f"activation {config.hidden_act!r}")
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotary_dim = read_rotary_dim(config, head_dim, allow_partial_rope)
    context, scaling = read_context_and_scaling(config, rotary_dim)
    return ModelSpec(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=getattr(config, "intermediate_size", 0),  # some have only experts
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        context=context,
        norm_eps=float(config.rms_norm_eps),
        rope_theta=float(config.rope_parameters["rope_theta"]),
        rope_scaling=scaling,
        tied_embeddings=config.tie_word_embeddings,
        unrotated_dim=head_dim - rotary_dim,
    )
