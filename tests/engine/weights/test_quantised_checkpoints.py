"""A quantised checkpoint computes what its weights stand for, or is refused by name."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from shoal.kernels.packed import PackedWeight
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.models.quantisation_config import read_weight_format
from shoal.services.engine.weights import hub
from shoal.services.engine.weights.checkpoint import open_checkpoint, read_spec
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.recipe import Recipe
from support.methods import greedy, lab_of, profile_of
from support.models import BLOCKS, TOKENS, Oracle, load_engine, logits_across_ranks
from support.quantised import FORMATS, awq, gptq, mxfp4, save_quantised

PROMPT = TOKENS[:24]
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A8_AWQ"}}
BY_LIBRARY = {"quant_library": "modelopt", "quant_algo": "NVFP4"}
GPTQ, AWQ = gptq()[0], awq()[0]
_INT4 = {"weights": {"num_bits": 4, "group_size": 128}}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"a": _INT4},
}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits_of(model):
    """Runs many rows and then one, since the kernels differ."""
    _, decoder = load_engine(model)
    chunks = SequenceChunk(PROMPT[:-1], 0, BLOCKS), SequenceChunk(PROMPT[-1:], 23, BLOCKS)
    return torch.cat([*map(decoder.logits, chunks)]).cpu()


def assert_stands_for(logits, plain):
    torch.testing.assert_close(logits, Oracle(plain).logits(PROMPT), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_logits_of_its_weights(tiny_of, tmp_path, name):
    source = tiny_of("qwen2").folder  # which has biases, and a scale to fold into the queries
    quantised, plain = save_quantised(source, tmp_path, *FORMATS[name]())
    model = open_checkpoint(str(quantised))
    assert isinstance(load_engine(model)[0].qkv(0)[0].weight, PackedWeight)
    assert_stands_for(logits_of(model), plain)
    if "activation order" in name:
        with pytest.raises(ShoalError, match=r"o_proj is quantised in activation order"):
            logits_across_ranks(model, PROMPT, tmp_path)
    else:
        assert_stands_for(logits_across_ranks(model, PROMPT, tmp_path), plain)


@pytest.mark.parametrize(
    ("family", "make", "skipped"),
    [
        ("gpt_oss", mxfp4, ["self_attn"]),
        ("glm4_moe", awq, ["k_proj", "shared_experts"]),
        ("deepseek_v3", FORMATS["fp8 by block"], []),
        ("qwen3_5", FORMATS["compressed fp8 by channel"], ["in_proj_a", "in_proj_b"]),
    ],
)
def test_experts_and_projections_that_were_left_unquantised(
    tiny_of, tmp_path, family, make, skipped
):
    quantised, plain = save_quantised(tiny_of(family).folder, tmp_path, *make(), skipped)
    model = open_checkpoint(str(quantised))
    logits = load_engine(model)[1].logits(SequenceChunk(PROMPT, 0, BLOCKS))
    assert_stands_for(logits.cpu(), plain)
    if not model.spec.recurrence:
        assert_stands_for(logits_across_ranks(model, PROMPT, tmp_path), plain)


def test_every_precision_shares_packed_experts_on_the_cuda_kernels(tiny_of, tmp_path):
    pytest.importorskip("triton")
    from support.gpu import triton_device

    source, device = tiny_of("gpt_oss").folder, triton_device()
    quantised, _ = save_quantised(source, tmp_path, *mxfp4(), ["self_attn"])
    loader, decoder = load_engine(open_checkpoint(str(quantised)), device)
    mlp, x = decoder.model.layers[0].mlp, torch.randn(3, 64)
    assert loader.layer(0, device.kernels.int8_linear).mlp.experts is mlp.experts
    _, twin = load_engine(open_checkpoint(str(quantised)), open_device("cpu", "float32"))
    expected = twin.model.layers[0].mlp(x, None)
    torch.testing.assert_close(mlp(x.to(device.place), None).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_recipes_answer_as_they_do_on_the_unpacked_weights(tiny, tmp_path):
    recipe = Recipe(2, tail=8, repair_share=0.2, fill="identity", precision="int8")
    models = [open_checkpoint(str(path)) for path in save_quantised(tiny.folder, tmp_path, *awq())]
    engines = [lab_of(model, profile_of(model.spec, {"fast": recipe})) for model in models]
    assert greedy(engines[0], recipe, TOKENS[:150]) == greedy(engines[1], recipe, TOKENS[:150])


def test_the_two_versions_of_gptq_have_different_fingerprints(tiny, tmp_path):
    quantised, _ = save_quantised(tiny.folder, tmp_path, *gptq())
    first = open_checkpoint(str(quantised)).fingerprint
    edit(quantised, quantization_config=GPTQ | {"checkpoint_format": "gptq_v2"})
    assert open_checkpoint(str(quantised)).fingerprint != first


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantisation 'bitsandbytes'; Shoal runs awq, "),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 fmt of 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"block size of \[128\]"),
        (AWQ | {"version": "GEMV"}, "AWQ version of 'GEMV'"),
        (GPTQ | {"bits": 3}, "GPTQ weights of 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ checkpoint_format of 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}, "GPTQ setting dynamic"),
        (COMPRESSED | {"format": "marlin-24"}, "compressed-tensors format 'marlin-24'"),
        (COMPRESSED | {"transform_config": {"a": 1}}, "compressed-tensors transform_config"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (COMPRESSED | {"config_groups": {"a": _INT4, "b": {"weights": {}}}}, "2 weight formats"),
    ],
)
def test_a_format_that_cannot_run_is_named_without_the_weights(folder, config, cause):
    edit(folder, quantization_config=config)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ShoalError, match=f"has the unsupported .*{cause}"):
        open_checkpoint(str(folder))


_KEYS = sorted({*GPTQ, *AWQ, *COMPRESSED, "weights", "dynamic", "sparsity_config", "quant_algo"})
_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 4, 1.5, "", "gptq", "fp8"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from([GPTQ, AWQ, COMPRESSED]), st.sampled_from(_KEYS), _VALUES)
def test_any_setting_gives_a_format_or_a_refusal(config, key, value):
    try:
        found = read_weight_format({"quantization_config": config | {key: value}}, {})
    except ValueError:
        return
    assert found.bytes_each(4096) >= 0.5


def test_a_quantisers_own_file_is_downloaded_first_and_read(folder, tmp_path, monkeypatch):
    (folder / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    (fetched := tmp_path / "fetched").mkdir()

    def fetch(name, patterns):
        for path in {path for pattern in patterns for path in folder.glob(pattern)}:
            shutil.copy(path, fetched)
        return fetched

    monkeypatch.setattr(hub, "fetch", fetch)
    with pytest.raises(ShoalError, match="ModelOpt quant_algo of 'W4A8_AWQ'"):
        open_checkpoint("someone/tiny-w4a8")
    assert not (fetched / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("file", "content", "layout"),
    [
        ("quantize_config.json", {"bits": 4}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "awq"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "nvfp4"),
        ("config.json", {"quantization_config": BY_LIBRARY}, "nvfp4"),
        ("config.json", {"compression_config": COMPRESSED}, "packed"),
        ("config.json", {"text_config": {"quantization_config": GPTQ}}, "gptq"),
    ],
)
def test_every_place_that_records_a_format_is_read(file, content, layout):
    config, files = (content, {}) if file == "config.json" else ({}, {file: content})
    assert read_weight_format(config, files).layout == layout


@pytest.mark.parametrize(
    ("ignored", "skipped"),
    [
        ("vision_tower.vision_model.encoder.layers.0.self_attn.k_proj", []),
        ("model.layers.0.self_attn.q_norm", []),
        ("re:.*self_attn.*", ["self_attn"]),
    ],
)
def test_the_size_follows_what_was_left_unquantised(tiny, tmp_path, ignored, skipped):
    config, pack = awq()
    config = config | {"modules_to_not_convert": ["lm_head", ignored]}
    quantised, _ = save_quantised(tiny.folder, tmp_path, config, pack, skipped)
    tensors = load_file(quantised / "model.safetensors")
    on_disk = sum(tensor.nbytes for name, tensor in tensors.items() if "_proj" in name)
    assert sum(read_spec(str(quantised)).stored_bytes(4)) == pytest.approx(on_disk, rel=0.1)


def test_a_checkpoint_of_mlx_is_refused(folder):
    edit(folder, quantization={"bits": 4})
    with pytest.raises(ShoalError, match="unsupported quantisation 'mlx'"):
        read_spec(str(folder))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPTQ, r"q_proj.qweight .* has the shape \[64, 8\], but config.json implies \[8, 64\]"),
        (AWQ | {"group_size": 64}, r"q_proj.scales .* has the shape"),
        ({"quant_method": "mxfp4"}, "q_proj is quantised in a way that config.json does not"),
        (None, "lack model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_weights_of_another_format_than_the_declared_one_are_refused(tiny, tmp_path, config, cause):
    quantised, _ = save_quantised(tiny.folder, tmp_path, config, awq()[1])
    with pytest.raises(ShoalError, match=cause):
        load_engine(open_checkpoint(str(quantised)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
def test_a_quantised_tensor_that_nothing_declares_is_not_taken_at_face_value(folder, dtype):
    path, name = folder / "model.safetensors", "model.layers.0.mlp.down_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: tensors[name].to(dtype)}, path)
    with pytest.raises(ShoalError, match=rf"{name} .* is quantised"):
        load_engine(open_checkpoint(str(folder)))
