"""Models for tests, and `transformers` as the oracle of what they should say."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shoal.kernels.interface import Kernels
from shoal.kernels.reference.attention import ReferenceAttention
from shoal.kernels.reference.matmul import Stepwise, TorchLinear
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.hardware.device import Device, open_device
from shoal.services.engine.model import Model
from shoal.services.engine.parallel.group import join_group
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.engine.weights.tensors import Weights
from shoal.services.recipes.fill import FillMap
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.recipes.seams import seam_pages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Tiny models know only the real model's first tokens. The whole vocabulary would be most of their
# weights, and most of the work in each step.
TINY_VOCABULARY = 8192
BLOCKS = range(160)
_RANDOM = torch.Generator().manual_seed(1)
TOKENS = torch.randint(3, min(TINY_VOCABULARY, 40000), (2000,), generator=_RANDOM).tolist()
ANSWER = {"max_tokens": 8, "ignore_eos": True}
# For the tiny model. Its fill is noise, so an answer shows just which rows were filled.
SHALLOW = Profile(
    {"exact": EXACT, "fast": Recipe(1, tail=64, repair_share=0.1)},
    {("fused", 1): FillMap(torch.randn(192, 64, generator=_RANDOM), torch.zeros(192))},
)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
WINDOW = 100
FAMILIES = {
    "qwen2": {"family": "qwen2", "rope_parameters": YARN},
    "qwen3": {"family": "qwen3", "head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": {
        "family": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "mistral": {"family": "mistral", "sliding_window": WINDOW},
}
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
# These are checked in one process, and only the long tests also serve them.
MORE_FAMILIES = {
    "smollm3": {
        "family": "smollm3",
        "no_rope_layer_interval": 2,
        "rope_parameters": YARN,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 2),
    },
    "granite": {"family": "granite", **_GRANITE},
    "granitemoe": {"family": "granitemoe", "num_local_experts": 4, **_GRANITE},
    "gemma3": {
        "family": "gemma3_text",
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "glm4_moe": {
        "family": "glm4_moe",
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        **SIGMOID_EXPERTS,
    },
    "deepseek_v3": {
        "family": "deepseek_v3",
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 24,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "rms_norm_eps": 0.1,
        "rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.7},
        **SIGMOID_EXPERTS,
    },
    "gpt_oss": {
        "family": "gpt_oss",
        "head_dim": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": WINDOW,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
}
_DELTA_NETS = {
    "num_hidden_layers": 6,
    "layer_types": ["linear_attention", "full_attention"] * 3,
    "head_dim": 32,
    "eos_token_id": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
HYBRIDS = {
    "qwen3_next": {"family": "qwen3_next", **_DELTA_NETS, **_SHARED_EXPERT},
    "qwen3_5": {"family": "qwen3_5_text", **_DELTA_NETS, "max_position_embeddings": 4096},
    "qwen3_5_moe": {"family": "qwen3_5_moe_text", **_DELTA_NETS, **_SHARED_EXPERT},
}


@contextmanager
def silently(title, total):
    """A stage that shows no progress."""
    yield lambda amount: None


def save_tiny_model(
    folder, tokenizer_from, *, family="llama", seed=0, shard_size="1GB", stacked=False, **changes
):
    shape = {
        "vocab_size": TINY_VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
        "initializer_range": 0.2,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes))
    for name, parameter in model.state_dict().items():
        if name.endswith("bias") or "norm" in name:  # or a test could not tell if they were used
            parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("sinks"):
            parameter.data += 4
        if name.endswith("A_log"):  # or its memory would not outlast a few tokens
            parameter.data -= 6
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not stacked)
    shutil.copy(tokenizer_from.folder / "tokenizer_config.json", folder)
    (folder / "tokenizer.json").write_text(_tiny_tokenizer(tokenizer_from.folder))
    return folder


@cache
def _tiny_tokenizer(real_folder):
    """Returns tokenizer.json with only a tiny model's tokens, which keep their ids."""
    definition = json.loads((real_folder / "tokenizer.json").read_bytes())
    bpe = definition["model"]
    bpe["vocab"] = {text: token for text, token in bpe["vocab"].items() if token < TINY_VOCABULARY}
    bpe["merges"] = [pair for pair in bpe["merges"] if pair.replace(" ", "") in bpe["vocab"]]
    return json.dumps(definition)


class Oracle:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._greedy = cache(self._generate)

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def greedy(self, prompt, count):
        """Does not stop at the end-of-text token."""
        return self._greedy(tuple(prompt), count)

    def _generate(self, prompt, count):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        out = self.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        return out[0, len(prompt) :].tolist()


def load_engine(checkpoint, device=None, adapters=()):
    """A loader and a decoder whose cache starts full of NaN."""
    device = device or open_device(dtype="float32")
    loader = ModelLoader(Weights(checkpoint.folder), checkpoint.spec, device, adapters)
    spare = seam_pages(checkpoint.spec, compression=device.cache_compression)
    paged = PagedCache(checkpoint.spec, len(BLOCKS), 16, device, spare)
    paged.layers.fill_(torch.nan)
    paged.spare.fill_(torch.nan)
    return loader, Decoder(Model(loader, device.kernels.linear, paged), loader.head())


def logits_across_ranks(checkpoint, tokens, folder, ranks=2, adapters=()):
    """Runs each tensor-parallel rank in a thread, on torch's own kernels."""
    kernels = Kernels(ReferenceAttention, partial(Stepwise, product=TorchLinear), None)
    shard = replace(checkpoint, spec=part_of(checkpoint.spec, ranks))

    def run(rank):
        group = join_group(folder, rank, ranks, "cpu")
        device = Device(torch.device("cpu"), torch.float32, kernels, group)
        _, decoder = load_engine(shard, device, adapters)
        return decoder.logits(SequenceChunk(tokens, 0, BLOCKS, adapter=len(adapters)))

    with ThreadPoolExecutor(ranks) as pool:
        return [*pool.map(run, range(ranks))][-1]


def continue_greedily(decoder, prompt, count, blocks=BLOCKS):
    """After a prefill, as a decode worker would: from the last prompt token."""
    tokens = list(prompt)
    for _ in range(count):
        tokens += decoder.step(
            [SequenceChunk(tokens[-1:], len(tokens) - 1, blocks, SamplingParams())]
        )
    return tokens[len(prompt) :]
