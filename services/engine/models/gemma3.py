"""Gemma 3, for text alone: mostly windowed layers, with norms before and after each half."""

from dataclasses import replace
from typing import Any

from shoal.services.engine.models.common import (
    common_shape,
    read_positive,
    read_windows,
    with_layers,
)
from shoal.services.engine.spec import ModelSpec

ARCHITECTURES = {"Gemma3ForCausalLM": "gemma3_text", "Gemma3ForConditionalGeneration": "gemma3"}


def describe(config: Any) -> ModelSpec:
    by_kind = {
        kind: common_shape(config, rope=config.rope_parameters[kind])
        for kind in ("full_attention", "sliding_attention")
    }
    spec = by_kind["full_attention"]
    layers = [
        replace(by_kind[kind].attention(0), window=window)
        for kind, window in zip(config.layer_types, read_windows(config, spec), strict=True)
    ]
    return replace(
        with_layers(spec, layers),
        head_norms=True,
        zero_centred_norms=True,
        post_norms=True,
        embedding_scale=spec.hidden**0.5,
        query_scale=(spec.head_dim / read_positive(config, "query_pre_attn_scalar")) ** 0.5,
    )
