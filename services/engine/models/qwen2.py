"""Qwen2 and 2.5: a Llama with query, key and value biases, and perhaps a sliding window."""

from typing import Any

from shoal.services.engine.models.common import common_shape, with_windows
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"Qwen2ForCausalLM": "qwen2"}


def describe(config: Any) -> ModelSpec:
    return with_windows(common_shape(config), config)
