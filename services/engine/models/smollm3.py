"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from typing import Any

from shoal.services.engine.models.common import common_shape, read_windows, with_layers
from shoal.services.engine.spec import AttentionSpec, ModelSpec

ARCHITECTURES = {"SmolLM3ForCausalLM": "smollm3"}
SETTINGS = {"no_rope_layers"}


def describe(config: Any) -> ModelSpec:
    spec = common_shape(config)
    if any(read_windows(config, spec)):
        raise ValueError("sliding_window, which no SmolLM3 has")
    # Despite its name, the list has a 1 for each layer that does use RoPE.
    has_rope = config.no_rope_layers[: spec.layers]
    return with_layers(
        spec, [spec.attention(0) if has else AttentionSpec(None) for has in has_rope]
    )
