"""Mistral: a Llama whose layers may all see only a sliding window."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models.common import common_shape, read_window
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"MistralForCausalLM": "mistral"}


def describe(config: Any) -> ModelSpec:
    spec = common_shape(config)
    window = read_window(config, spec)
    if window and set(getattr(config, "layer_types", None) or ()) - {"sliding_attention"}:
        raise ValueError("layer_types, with a sliding window in only some layers")
    return replace(spec, window=window)
