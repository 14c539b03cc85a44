"""The engine against `transformers`."""

from functools import partial

import pytest
import torch

from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.state import RecurrentState
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.evaluation.needles import make_needle
from shoal.services.evaluation.trials import mean_kl
from support.models import (
    BLOCKS,
    FAMILIES,
    HYBRIDS,
    MORE_FAMILIES,
    TOKENS,
    YARN,
    Oracle,
    continue_greedily,
    load_engine,
    save_tiny_model,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
VARIANTS = {
    "grouped queries, tied embeddings": {},
    "a key head for each head, own output matrix": {
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    },
    "llama 3 rope": {"rope_parameters": LLAMA3_ROPE},
    "biases and wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "sharded": {"shard_size": "60KB"},
    **FAMILIES,
    **MORE_FAMILIES,
    **HYBRIDS,
    "yarn on a part of a wide head": HYBRIDS["qwen3_next"]
    | {"head_dim": 256, "rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
    "yarn with every setting": {
        "rope_parameters": YARN
        | {"attention_factor": 1.3, "beta_fast": 8, "beta_slow": 2, "truncate": False}
    },
    "stacked experts in every other layer, with plain shares": FAMILIES["qwen3_moe"]
    | {"stacked": True, "decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": False},
    "a qwen with a window in every layer": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 0,
    },
    "a qwen with a window in its upper layers": {
        "family": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 2,
    },
    "granite's experts as transformers holds them": MORE_FAMILIES["granitemoe"] | {"stacked": True},
    "a gemma with one key head and only windows": MORE_FAMILIES["gemma3"]
    | {"num_key_value_heads": 1, "layer_types": ["sliding_attention"] * 4},
    "a deepseek with full-rank queries, biases and plain rope": MORE_FAMILIES["deepseek_v3"]
    | {
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
        "rope_parameters": None,
    },
    "a glm with one group, two shared experts and no qk-norm": MORE_FAMILIES["glm4_moe"]
    | {"n_group": 1, "topk_group": 1, "n_shared_experts": 2, "use_qk_norm": False},
}


def assert_logits_match(checkpoint, tokens, device=None):
    _, decoder = load_engine(checkpoint, device)
    feed = partial(SequenceChunk, blocks=BLOCKS, state=RecurrentState())
    decoder.step([feed(tokens[:37], 0)])
    spans = [(37, len(tokens) - 1), (len(tokens) - 1, len(tokens))]
    logits = torch.cat([decoder.logits(feed(tokens[a:b], a)) for a, b in spans])
    expected = Oracle(checkpoint.folder).logits(tokens)[37:]
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_on_each_kind_of_model(name, checkpoint, tmp_path):
    folder = save_tiny_model(tmp_path, checkpoint, **VARIANTS[name])
    assert (folder / "model.safetensors.index.json").exists() == (name == "sharded")
    assert_logits_match(open_checkpoint(str(folder)), TOKENS[150:300])


def test_logits_match_on_real_weights(checkpoint, tokenizer):
    assert_logits_match(checkpoint, make_needle(tokenizer, 300, seed=1).prompt(tokenizer))


def test_logits_match_on_the_cuda_kernels(tiny):
    pytest.importorskip("triton")
    from support.gpu import triton_device

    assert_logits_match(tiny, TOKENS[:44], triton_device())


def test_experts_and_a_window_match_on_the_cuda_kernels(checkpoint, tmp_path):
    pytest.importorskip("triton")
    from support.gpu import triton_device

    window = {"use_sliding_window": True, "sliding_window": 20, "num_hidden_layers": 2}
    folder = save_tiny_model(tmp_path, checkpoint, **FAMILIES["qwen3_moe"] | window)
    assert_logits_match(open_checkpoint(str(folder)), TOKENS[:40], triton_device())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_stay_close(dtype, checkpoint, tokenizer, oracle):
    tokens = tokenizer.encode_request("Name three rivers in Europe, and say where each one ends.")
    _, decoder = load_engine(checkpoint, open_device(dtype=dtype))
    assert (
        mean_kl(oracle.logits(tokens), decoder.logits(SequenceChunk(tokens, 0, BLOCKS)).cpu())
        < 0.01
    )


def test_prompts_and_decodes_share_a_step(tiny):
    _, decoder = load_engine(tiny)
    first, second, scattered = TOKENS[:40], TOKENS[40:150], [9, 30, 4, 21, 8, 7, 50, 12]
    decoder.step(
        [SequenceChunk(first[:-1], 0, [3, 1, 2]), SequenceChunk(second[:50], 0, scattered)]
    )
    sampled = decoder.step(
        [
            SequenceChunk(TOKENS[:5], 0, [60]),
            SequenceChunk(first[-1:], 39, [3, 1, 2], SamplingParams()),
            SequenceChunk(second[50:], 50, scattered, SamplingParams()),
        ]
    )
    oracle = Oracle(tiny.folder)
    assert sampled == oracle.greedy(first, 1) + oracle.greedy(second, 1)
    assert continue_greedily(decoder, second, 8, scattered) == oracle.greedy(second, 8)
