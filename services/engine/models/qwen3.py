"""Qwen3: a Qwen2 with an RMSNorm on each head's query and key (QK-norm)."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models import qwen2
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"Qwen3ForCausalLM": "qwen3"}


def describe(config: Any) -> ModelSpec:
    return replace(qwen2.describe(config), head_norms=True)
