"""Writes checkpoints of random weights, so that a service can be timed with nothing to download."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import TOKENIZER_FILES
from shoal.services.engine.weights.checkpoint import Checkpoint, find_tokenizer, open_checkpoint


def write_random_llama(
    folder: Path, spec: ModelSpec, tokenizer_from: str, device: str, deviation: float = 0.02
) -> Checkpoint:
    """Writes a Llama of this shape in bfloat16, with another model's smaller tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    scaling = {"rope_type": "llama3", **asdict(spec.rope_scaling)} if spec.rope_scaling else {}
    source = find_tokenizer(tokenizer_from)
    config = AutoConfig.for_model(
        "llama",
        num_hidden_layers=spec.layers,
        hidden_size=spec.hidden,
        intermediate_size=spec.intermediate,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        vocab_size=spec.vocabulary,
        max_position_embeddings=spec.context,
        rope_parameters={"rope_type": "default", "rope_theta": spec.rope_theta, **scaling},
        eos_token_id=AutoConfig.from_pretrained(source).eos_token_id,
        initializer_range=deviation,
    )
    torch.manual_seed(0)
    with torch.device(device):  # on a CPU, drawing 8 billion numbers takes minutes
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    del model
    torch.cuda.empty_cache()  # the workers size their caches by what is free
    for path in (path for pattern in TOKENIZER_FILES for path in source.glob(pattern)):
        if path.is_file() and not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
    return open_checkpoint(str(folder))
