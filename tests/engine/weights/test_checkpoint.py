import json
import re
import shutil

import pytest
from safetensors.torch import load_file

from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.infra.errors import ShoalError
from support.models import (
    BLOCKS,
    FAMILIES,
    HYBRIDS,
    MORE_FAMILIES,
    YARN,
    load_engine,
    save_tiny_model,
)

MINISTRAL = {
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 64,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "unsupported architecture GPT2LMHeadModel"),
        ({"quantization_config": {"bits": 4}}, "unsupported quantisation None"),
        ({"hidden_act": "gelu"}, "unsupported activation 'gelu'"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "unsupported RoPE scaling 'dynamic'",
        ),
        ({"rope_parameters": YARN | {"mscale": 1.0}}, "unsupported mscale in RoPE scaling 'yarn'"),
        ({"rope_parameters": YARN | {"factor": 0}}, "unsupported RoPE factor of 0"),
        ({"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30.0}, "unsupported setting final_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk_attention_config"),
        ({"sliding_window": 64}, "unsupported sliding_window"),
        (MINISTRAL, "unsupported layer_types"),
        ({"use_bidirectional_attention": True}, "unsupported setting use_bidirectional_attention"),
        ({"architectures": ["GraniteForCausalLM"], "logits_scaling": 0}, "logits_scaling of 0"),
        ({"architectures": ["Glm4MoeForCausalLM"], "n_group": 3}, "n_group of 3, with 128 experts"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "lack model.layers.0.self_attn.q_norm.weight"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 128}, r"gate_proj.* \[96, 64\], but config.json implies"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_with_the_cause(copy, changes, cause):
    edit(copy / "config.json", **changes)
    with pytest.raises(ShoalError, match=cause) as caught:
        load_engine(open_checkpoint(str(copy)))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["full_attention", "linear_attention"] * 3}, "last layer has no att"),
        ({"layer_types": ["sliding_attention", "full_attention"] * 3}, "'sliding_attention' in"),
        ({"linear_num_value_heads": 3}, "no multiple of linear_num_key_heads"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim of 0"),
        ({"attn_output_gate": False}, "unsupported attn_output_gate"),
        ({"rope_parameters": YARN | {"partial_rotary_factor": 0.1}}, "rotary_factor of 0.1"),
    ],
)
def test_a_hybrid_that_cannot_be_run_is_refused_with_the_cause(tiny_of, tmp_path, changes, cause):
    folder = shutil.copytree(tiny_of("qwen3_5").folder, tmp_path / "model")
    edit(folder / "config.json", **changes)
    with pytest.raises(ShoalError, match=cause):
        open_checkpoint(str(folder))


def test_weights_that_would_go_unused_are_refused(tiny_of, tmp_path):
    folder = shutil.copytree(tiny_of("qwen3").folder, tmp_path / "model")
    edit(folder / "config.json", architectures=["LlamaForCausalLM"])
    with pytest.raises(ShoalError, match=r"hold model\.layers\.0\.self_attn\.._norm\.weight"):
        load_engine(open_checkpoint(str(folder)))


def test_yarn_as_qwen_tells_users_to_add_it_lengthens_the_context(tiny_of, tmp_path):
    model = tiny_of("qwen2")
    path = shutil.copytree(model.folder, tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    older = {"rope_theta": 10000.0, "rope_scaling": scaling, "max_position_embeddings": 512}
    path.write_text(json.dumps(config | older))
    assert open_checkpoint(str(path.parent)).spec == model.spec
    assert model.spec.context == 2048


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"sliding_window": 99}),
        ("qwen3_moe", {"num_experts_per_tok": 3}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.0}}),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 0]}),
        ("granite", {"attention_multiplier": 0.2}),
        ("granite", {"logits_scaling": 2.0}),
        ("gemma3", {"sliding_window": 64}),
        ("glm4_moe", {"routed_scaling_factor": 1.0}),
    ],
)
def test_the_fingerprint_follows_each_setting_that_changes_answers(
    tiny_of, tmp_path, name, changes
):
    folder = shutil.copytree(tiny_of(name).folder, tmp_path / "model")
    edit(folder / "config.json", **changes)
    assert open_checkpoint(str(folder)).fingerprint != tiny_of(name).fingerprint


@pytest.mark.parametrize("name", FAMILIES | MORE_FAMILIES | HYBRIDS)
def test_the_parameters_that_are_counted_are_those_stored(tiny_of, name):
    stored = load_file(tiny_of(name).folder / "model.safetensors").items()
    in_matmuls = re.compile(r"\.layers\.(?!.*(conv1d|bias))")
    matrices = [one.numel() for key, one in stored if in_matmuls.search(key) and one.dim() > 1]
    assert tiny_of(name).spec.layer_parameters == sum(matrices)


def test_an_answer_also_ends_where_the_tokenizer_ends_a_turn(copy):
    (copy / "generation_config.json").unlink()
    edit(copy / "config.json", eos_token_id=0)
    assert open_checkpoint(str(copy)).end_tokens == {0, 2}
    edit(copy / "tokenizer_config.json", eos_token={"content": "<|im_start|>"})
    assert open_checkpoint(str(copy)).end_tokens == {0, 1}


def test_missing_and_cut_off_weights_are_named(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ShoalError, match=r"model\.safetensors is damaged"):
        load_engine(open_checkpoint(str(copy)))
    weights.unlink()
    with pytest.raises(ShoalError, match=r"model\.safetensors is missing"):
        open_checkpoint(str(copy))


def test_the_fingerprint_follows_the_weights_and_not_the_folder(tiny, copy, checkpoint, tmp_path):
    assert open_checkpoint(str(copy)).fingerprint == tiny.fingerprint
    other = save_tiny_model(tmp_path / "other", checkpoint, seed=1)
    assert open_checkpoint(str(other)).fingerprint != tiny.fingerprint
    edit(copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    assert open_checkpoint(str(copy)).fingerprint != tiny.fingerprint


def test_the_fingerprint_that_stored_profiles_hold_does_not_change(checkpoint):
    assert checkpoint.fingerprint[:16] == "c273994130bf0ca1"


def test_a_template_that_writes_bos_gets_no_second_one(copy):
    bos = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            "<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}
        },
    }
    edit(copy / "tokenizer.json", post_processor=adds_bos)
    edit(
        copy / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        chat_template="{{ bos_token }}{{ messages[0].content }}",
    )
    tokenizer = Tokenizer(copy)
    assert tokenizer.encode("hello").count(1) == 1
    assert tokenizer.encode_request("hello") == tokenizer.encode("hello")


def test_a_loaded_model_no_longer_depends_on_its_files(copy):
    _, decoder = load_engine(open_checkpoint(str(copy)))
    before = decoder.logits(SequenceChunk([5, 6, 7], 0, BLOCKS))
    weights = copy / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert decoder.logits(SequenceChunk([5, 6, 7], 0, BLOCKS)).equal(before)


def test_a_malformed_shard_index_is_named(copy):
    (copy / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with pytest.raises(ShoalError, match="has no weight_map"):
        open_checkpoint(str(copy))
