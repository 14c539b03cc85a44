"""Llama 2 and 3, and models of their shape. Every other family starts from this description."""

from typing import Any

from shoal.services.engine.models.rope_config import read_positions, turned_channels
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"LlamaForCausalLM": "llama"}


def describe(config: Any) -> ModelSpec:
    if getattr(config, "sliding_window", None):
        raise ValueError("sliding_window, which a Llama does not have")
    return common_shape(config)


def common_shape(config: Any, may_turn_part: bool = False) -> ModelSpec:
    """Biases are left out: a projection has one wherever the weights hold one."""
    if config.hidden_act != "silu":
        raise ValueError(f"activation {config.hidden_act!r}")
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    turned = turned_channels(config, head_dim, may_turn_part)
    context, scaling = read_positions(config, turned)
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
        unturned=head_dim - turned,
    )
