"""Turns config.json into a ModelSpec, and refuses by name whatever the engine would not honour.

A family is a module with ARCHITECTURES, each with its model type, and `describe`. That takes the
text model's configuration as `transformers` reads it, and raises ValueError naming an unsupported
feature. A family that reads pictures also has `describe_vision`.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.services.engine.models import (
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smolvlm,
)
from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import ShoalError

FAMILIES = (llama, mistral, qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_5, smolvlm)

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
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_depth": None,
    "scale_emb": 1,
}
_SIZES = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "vocab_size", "max_position_embeddings",
)  # fmt: skip


def spec_of(
    name: str, path: Path, raw: dict[str, Any], preparation: Callable[[], dict[str, Any]]
) -> ModelSpec:
    """`raw` is what the file at `path` holds. `preparation` reads preprocessor_config.json."""
    named = raw.get("architectures") or raw.get("model_type")
    architecture = named[0] if isinstance(named, list) else named
    kinds = [(own, kind, one) for one in FAMILIES for own, kind in one.ARCHITECTURES.items()]
    found = next((kind for kind in kinds if architecture in kind[:2]), None)
    if found is None:
        known = ", ".join(kind[0] for kind in kinds)
        raise ShoalError(
            f"{name} has the unsupported architecture {architecture}; Shoal runs {known}"
        )
    if raw.get("quantization_config"):
        raise ShoalError(f"{name} has quantised weights, which are unsupported; use the originals")
    _, model_type, family = found
    whole, config = _parsed(path, raw, model_type)
    for setting, idle in _FOREIGN.items():
        if (raw.get("text_config") or raw).get(setting) not in (None, idle):
            raise ShoalError(f"{name} has the unsupported setting {setting}")
    try:
        spec: ModelSpec = family.describe(config)
        if hasattr(family, "describe_vision"):
            spec = replace(spec, vision=family.describe_vision(whole, preparation()))
    except ValueError as error:
        raise ShoalError(f"{name} has the unsupported {error}") from error
    return spec


def _parsed(path: Path, raw: dict[str, Any], model_type: str) -> tuple[Any, Any]:
    """The whole configuration, and the text model's."""
    from transformers import CONFIG_MAPPING

    try:
        whole: Any = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(raw))
    except Exception as error:  # its validators raise several unrelated types
        raise ShoalError(f"{path}: {' '.join(str(error).split())}") from error
    config = whole.get_text_config()
    config.tie_word_embeddings = whole.tie_word_embeddings
    for size in _SIZES:
        if (value := getattr(config, size, 1)) is None or value < 1:
            raise ShoalError(f"{path}: {size} is {value}, and must be at least 1")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ShoalError(f"{path}: num_attention_heads is not a multiple of num_key_value_heads")
    return whole, config
