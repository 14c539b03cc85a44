"""Qwen2 and 2.5: a Llama with query, key and value biases, and perhaps a sliding window."""

from typing import Any

from shoal.services.engine.models import llama, mistral
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"Qwen2ForCausalLM": "qwen2"}


def describe(config: Any) -> ModelSpec:
    slides = "sliding_attention" in config.layer_types
    return mistral.describe(config) if slides else llama.common_shape(config)
