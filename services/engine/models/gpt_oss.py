"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models.common import (
    common_shape,
    read_chosen_experts,
    read_positive,
    read_windows,
    with_layers,
)
from shoal.services.engine.spec import ClampedSwiglu, ExpertSpec, ModelSpec

ARCHITECTURES = {"GptOssForCausalLM": "gpt_oss"}


def describe(config: Any) -> ModelSpec:
    spec, count = common_shape(config), config.num_local_experts
    windows = read_windows(config, spec)
    layers = [replace(spec.attention(0), window=window, sinks=True) for window in windows]
    experts = ExpertSpec(
        layers=frozenset(range(spec.layers)),
        count=count,
        chosen=read_chosen_experts(config, count),
        intermediate=spec.intermediate,
        normalised=True,
        interleaved=True,
    )
    alpha, limit = (read_positive(config, name) for name in ("swiglu_alpha", "swiglu_limit"))
    activation = ClampedSwiglu(alpha, limit)
    return replace(with_layers(spec, layers), experts=experts, activation=activation)
