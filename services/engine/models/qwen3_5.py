"""Qwen3.5, dense or with experts, for text alone. Its layers are those of Qwen3-Next."""

from typing import Any

from shoal.services.engine.models import qwen3_next
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
}


def describe(config: Any) -> ModelSpec:
    """Drops the M-RoPE settings, whose three positions differ only for images."""
    for setting in ("mrope_section", "mrope_interleaved"):
        config.rope_parameters.pop(setting, None)
    return qwen3_next.describe(config)
