"""LoRA adapters against PEFT."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.weights.adapters import (
    adapter_parameters,
    open_adapters,
    require_unchanged,
)
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.infra.errors import ShoalError
from support.adapters import ADAPTERS, save_adapter
from support.models import BLOCKS, TOKENS, Oracle, load_engine, logits_across_ranks
from support.quantised import gptq, save_quantised

PROMPT = TOKENS[:30]
CLOSE = {"atol": 1e-3, "rtol": 1e-4}


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, tiny, **ADAPTERS["everything"])
    return folder


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_rows_of_one_batch_each_get_their_own_adapter(tiny_of, tmp_path, family):
    model, folders = tiny_of(family), {name: tmp_path / name for name in ADAPTERS}
    oracles = [save_adapter(folders[name], model, **ADAPTERS[name]) for name in ADAPTERS]
    adapters = open_adapters(folders, model.spec)
    _, decoder = load_engine(model, adapters=adapters)
    chunks = [
        SequenceChunk(PROMPT, 0, [2 * number, 2 * number + 1], SamplingParams(), adapter=number)
        for number in range(3)
    ]
    expected = torch.stack([one.logits(PROMPT)[-1] for one in (Oracle(model.folder), *oracles)])
    assert torch.pdist(expected).min() > 1
    torch.testing.assert_close(decoder.forward(chunks).logits.cpu(), expected, **CLOSE)
    singles = [replace(chunk, tokens=PROMPT[-1:], start=29) for chunk in chunks]
    torch.testing.assert_close(decoder.forward(singles).logits.cpu(), expected, **CLOSE)
    across = logits_across_ranks(model, PROMPT, tmp_path, adapters=adapters[:1])
    torch.testing.assert_close(across[-1], expected[1], **CLOSE)

    updates = [
        update
        for layer in decoder.model.layers
        for update in (
            layer.qkv_update,
            layer.output_update,
            layer.mlp.up_update,
            layer.mlp.down_update,
        )
    ]
    assert adapter_parameters(adapters, model.spec) == sum(
        u.a.numel() + u.b.numel() for u in updates
    )


def test_an_adapter_runs_on_quantised_weights(tiny, tmp_path):
    folders = save_quantised(tiny.folder, tmp_path, *gptq(desc_act=True))
    quantised, plain = (open_checkpoint(str(folder)) for folder in folders)
    oracle = save_adapter(tmp_path / "adapter", plain, **ADAPTERS["everything"])
    adapters = open_adapters({"mine": tmp_path / "adapter"}, quantised.spec)
    _, decoder = load_engine(quantised, adapters=adapters)
    logits = decoder.logits(SequenceChunk(PROMPT, 0, BLOCKS, adapter=1))
    torch.testing.assert_close(logits.cpu(), oracle.logits(PROMPT), **CLOSE)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"intermediate": 128},
            r"layers.0.mlp.gate_proj.lora_B.weight has the shape \[96, 4\], but",
        ),
        ({"layers": 3}, "layers.3.mlp.down_proj.lora_A.weight is not of a projection that can be"),
    ],
)
def test_an_adapter_for_another_model_is_refused_with_the_tensor(tiny, saved, changes, cause):
    with pytest.raises(ShoalError, match=f"^lora mine: model.{cause}"):
        open_adapters({"mine": saved}, replace(tiny.spec, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "the setting use_dora is unsupported"),
        ({"modules_to_save": ["lm_head"]}, "the setting modules_to_save is unsupported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights of 'pissa' is unsupported"),
        ({"peft_type": "IA3"}, "peft_type of 'IA3' is unsupported"),
        ({"r": 8}, r"q_proj.lora_A.weight has the shape \[4, 64\], but the model needs \[8, 64\]"),
        ({"lora_alpha": "high"}, "lora_alpha of 'high' is not a positive number"),
        ({"rank_pattern": {"(": 2}}, "the patterns for r are malformed"),
    ],
)
def test_a_setting_that_would_be_misread_is_refused(tiny, saved, tmp_path, changes, cause):
    path = shutil.copytree(saved, tmp_path / "copy") / "adapter_config.json"
    opened = open_adapters({"mine": path.parent}, tiny.spec)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ShoalError, match=cause):
        open_adapters({"mine": path.parent}, tiny.spec)
    with pytest.raises(ShoalError, match="is not what the gateway found"):
        require_unchanged(opened)


def test_a_missing_adapter_is_named(tiny, tmp_path):
    with pytest.raises(ShoalError, match=r"lora mine: .*adapter_config\.json is missing"):
        open_adapters({"mine": tmp_path}, tiny.spec)
