"""Qwen3: each head's query and key are normalised."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models import qwen2
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"Qwen3ForCausalLM": "qwen3"}


def describe(config: Any) -> ModelSpec:
    return replace(qwen2.describe(config), head_norms=True)
