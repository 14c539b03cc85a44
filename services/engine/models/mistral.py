"""Mistral: a Llama whose layers may all see only a sliding window."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models.llama import common_shape
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"MistralForCausalLM": "mistral"}


def describe(config: Any) -> ModelSpec:
    spec, window = common_shape(config), config.sliding_window
    if window is None or window >= spec.context:
        return spec
    if window < 1:
        raise ValueError(f"sliding_window of {window}")
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if kinds != {"sliding_attention"}:
        raise ValueError("layer_types, with a sliding window in only some layers")
    return replace(spec, window=window)
