"""Turns config.json into a ModelSpec, and refuses by name whatever the engine would not honour.

A family is a module with an ARCHITECTURE, a MODEL_TYPE, and `describe`. That takes the
configuration as `transformers` reads it, and raises ValueError naming an unsupported feature.
"""

import copy
from pathlib import Path
from typing import Any

from shoal.services.engine.families import llama, mistral, qwen2, qwen3, qwen3_moe
from shoal.services.engine.spec import ModelSpec
from shoal.services.errors import ShoalError

FAMILIES = (llama, mistral, qwen2, qwen3, qwen3_moe)

# Settings of other models that are saved under these architectures, and the values that do nothing.
_FOREIGN = {
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "partial_rotary_factor": 1,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_depth": None,
    "scale_emb": 1,
}
_SIZES = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "vocab_size", "max_position_embeddings",
)  # fmt: skip


def spec_of(name: str, path: Path, raw: dict[str, Any]) -> ModelSpec:
    """`raw` is what the file at `path` holds."""
    named = raw.get("architectures") or raw.get("model_type")
    architecture = named[0] if isinstance(named, list) else named
    family = next((f for f in FAMILIES if architecture in (f.ARCHITECTURE, f.MODEL_TYPE)), None)
    if family is None:
        known = ", ".join(one.ARCHITECTURE for one in FAMILIES)
        raise ShoalError(
            f"{name} has the unsupported architecture {architecture}; Shoal runs {known}"
        )
    if raw.get("quantization_config"):
        raise ShoalError(f"{name} has quantised weights, which are unsupported; use the originals")
    for setting, idle in _FOREIGN.items():
        if raw.get(setting) not in (None, idle):
            raise ShoalError(f"{name} has the unsupported setting {setting}")
    config = _parsed(path, raw, family.MODEL_TYPE)
    try:
        spec: ModelSpec = family.describe(config)
    except ValueError as error:
        raise ShoalError(f"{name} has the unsupported {error}") from error
    return spec


def _parsed(path: Path, raw: dict[str, Any], model_type: str) -> Any:
    from transformers import CONFIG_MAPPING

    try:
        config: Any = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(raw))
    except Exception as error:  # its validators raise several unrelated types
        raise ShoalError(f"{path}: {' '.join(str(error).split())}") from error
    for size in _SIZES:
        if (value := getattr(config, size)) is None or value < 1:
            raise ShoalError(f"{path}: {size} is {value}, and must be at least 1")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ShoalError(f"{path}: num_attention_heads is not a multiple of num_key_value_heads")
    return config
