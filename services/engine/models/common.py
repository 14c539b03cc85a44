"""Reads the settings that most families share. Anything unsupported raises ValueError."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shoal.services.engine.models.rope_config import read_context_and_scaling, read_rotary_dim
from shoal.services.engine.spec import Activation, AttentionSpec, ModelSpec

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def common_shape(
    config: Any, allow_partial_rope: bool = False, rope: Mapping[str, Any] | None = None
) -> ModelSpec:
    """Describes a Llama of the configured sizes, with `rope` in place of its RoPE settings.

    A projection has a bias wherever the weights hold one.
    """
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation {activation!r}")
    heads, rope = config.num_attention_heads, rope or config.rope_parameters
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotary_dim = read_rotary_dim(rope, head_dim, allow_partial_rope)
    context, scaling = read_context_and_scaling(rope, config.max_position_embeddings, rotary_dim)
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
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=scaling,
        tied_embeddings=config.tie_word_embeddings,
        unrotated_dim=head_dim - rotary_dim,
        activation=_ACTIVATIONS[activation],
    )


def read_windows(config: Any, spec: ModelSpec) -> list[int | None]:
    """Returns each layer's sliding window, as `layer_types` gives them."""
    for kind in sorted(set(config.layer_types) - {"sliding_attention", "full_attention"}):
        raise ValueError(f"{kind!r} in layer_types")
    window = read_window(config, spec)
    return [window if kind == "sliding_attention" else None for kind in config.layer_types]


def read_window(config: Any, spec: ModelSpec) -> int | None:
    """Returns the sliding window, or None if it would hide nothing."""
    window: int | None = config.sliding_window
    if window is not None and window < 1:
        raise ValueError(f"sliding_window of {window}")
    return None if window is None or window >= spec.context else window


def with_windows(spec: ModelSpec, config: Any) -> ModelSpec:
    """Gives a window to the layers that `layer_types` names."""
    windows = read_windows(config, spec)
    return with_layers(spec, [replace(spec.attention(0), window=window) for window in windows])


def with_layers(spec: ModelSpec, layers: Sequence[AttentionSpec]) -> ModelSpec:
    """Gives each layer its own attention."""
    if len(layers) != spec.layers:
        raise ValueError(f"list of {len(layers)} layer types, for {spec.layers} layers")
    if len({layer.window for layer in layers}) == 1:
        spec = replace(spec, window=layers[0].window)
    return spec if set(layers) == {spec.attention(0)} else replace(spec, layer_attention=(*layers,))


def read_positive(config: Any, name: str) -> float:
    value = getattr(config, name)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{name} of {value!r}")
    return float(value)


def read_chosen_experts(config: Any, count: int) -> int:
    """Returns how many of the experts each token is routed to."""
    chosen: int = config.num_experts_per_tok
    if not (chosen and count and 1 <= chosen <= count):
        raise ValueError(f"num_experts_per_tok of {chosen}, with {count} experts")
    return chosen
