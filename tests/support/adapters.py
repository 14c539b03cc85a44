"""LoRA adapters that PEFT writes, with PEFT as the oracle of what they should say."""

import torch

from support.models import Oracle

ADAPTERS = {
    "everything": {"r": 4, "lora_alpha": 2, "target_modules": "all-linear"},
    "patterns": {
        "r": 2,
        "lora_alpha": 1,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj"],
        "layers_to_transform": [0, 2],
        "rank_pattern": {"v_proj": 6},
        "alpha_pattern": {r"layers\.2\..*": 3},
    },
}


def save_adapter(folder, checkpoint, **settings):
    """Saves an adapter of random weights, and returns an oracle of the model with it."""
    from peft import LoraConfig, get_peft_model

    oracle = Oracle(checkpoint.folder)
    torch.manual_seed(len(folder.name))
    config = LoraConfig(task_type="CAUSAL_LM", **{"init_lora_weights": False} | settings)
    oracle.model = get_peft_model(oracle.model, config).eval()
    oracle.model.save_pretrained(folder, save_embedding_layers=False)
    return oracle
