"""Llama 2 and 3, and models of their shape."""

from typing import Any

from shoal.services.engine.models.common import common_shape
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"LlamaForCausalLM": "llama"}


def describe(config: Any) -> ModelSpec:
    if getattr(config, "sliding_window", None):
        raise ValueError("sliding_window, which a Llama does not have")
    return common_shape(config)
