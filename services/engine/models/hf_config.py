"""Turns config.json into a ModelSpec, and refuses by name whatever the engine would not honour.

A model family is a module with ARCHITECTURES, each with its model type, and `describe`. That takes
the text model's configuration as `transformers` reads it, and raises ValueError naming an
unsupported feature. A vision-language family also has `describe_vision`. SETTINGS names those of
the settings below that a family does honour.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.services.engine.models import (
    deepseek_v3,
    gemma3,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smollm3,
    smolvlm,
)
from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import ShoalError

FAMILIES = (
    llama, mistral, qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_5, smollm3, smolvlm, granite, gemma3,
    glm4_moe, gpt_oss, deepseek_v3,
)  # fmt: skip

# Settings of other models that are saved under these architectures, and the values that do nothing.
_UNSUPPORTED_SETTINGS = {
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
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_depth": None,
    "scale_emb": 1,
    "use_bidirectional_attention": False,
}
_SIZES = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "vocab_size", "max_position_embeddings",
)  # fmt: skip


def spec_of(
    name: str, path: Path, raw: dict[str, Any], read_preprocessor: Callable[[], dict[str, Any]]
) -> ModelSpec:
    """Describes the model whose config.json, at `path`, holds `raw`.

    `read_preprocessor` reads preprocessor_config.json, and is called only for a vision model.
    """
    named = raw.get("architectures") or raw.get("model_type")
    architecture = named[0] if isinstance(named, list) else named
    supported = [
        (class_name, hf_type, module)
        for module in FAMILIES
        for class_name, hf_type in module.ARCHITECTURES.items()
    ]
    found = next((entry for entry in supported if architecture in entry[:2]), None)
    if found is None:
        known = ", ".join(entry[0] for entry in supported)
        raise ShoalError(
            f"{name} has the unsupported architecture {architecture}; Shoal runs {known}"
        )
    _, model_type, family = found
    full_config, config = _parse_config(path, raw, model_type)
    for setting, neutral in _UNSUPPORTED_SETTINGS.items():
        is_set = (raw.get("text_config") or raw).get(setting) not in (None, neutral)
        if is_set and setting not in getattr(family, "SETTINGS", ()):
            raise ShoalError(f"{name} has the unsupported setting {setting}")
    try:
        spec: ModelSpec = family.describe(config)
        if hasattr(family, "describe_vision"):
            spec = replace(spec, vision=family.describe_vision(full_config, read_preprocessor()))
    except ValueError as error:
        raise ShoalError(f"{name} has the unsupported {error}") from error
    return spec


def _parse_config(path: Path, raw: dict[str, Any], model_type: str) -> tuple[Any, Any]:
    """Returns the whole configuration as `transformers` reads it, and the text model's."""
    from transformers import CONFIG_MAPPING

    try:
        full_config: Any = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(raw))
    except Exception as error:  # its validators raise several unrelated types
        raise ShoalError(f"{path}: {' '.join(str(error).split())}") from error
    config = full_config.get_text_config()
    config.tie_word_embeddings = full_config.tie_word_embeddings
    for size in _SIZES:
        if (value := getattr(config, size, 1)) is None or value < 1:
            raise ShoalError(f"{path}: {size} is {value}, and must be at least 1")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ShoalError(f"{path}: num_attention_heads is not a multiple of num_key_value_heads")
    return full_config, config
