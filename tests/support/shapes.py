"""The configurations of large published models, for what needs no weights."""

import json

SHAPES = {
    "Qwen3-32B": {
        "model_type": "qwen3", "num_hidden_layers": 64, "hidden_size": 5120,
        "intermediate_size": 25600, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960,
    },
    "Llama-3.3-70B": {
        "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192,
        "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8,
        "vocab_size": 128256, "max_position_embeddings": 131072,
    },
    # The defaults in `transformers` are its sizes.
    "gpt-oss-120b": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "Qwen3-235B": {
        "model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096,
        "intermediate_size": 12288, "moe_intermediate_size": 1536, "num_experts": 128,
        "num_experts_per_tok": 8, "num_attention_heads": 64, "num_key_value_heads": 4,
        "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960,
    },
}  # fmt: skip


def save_shape(name, parent):
    (folder := parent / name).mkdir()
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder
