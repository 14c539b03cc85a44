"""SmolVLM2: a Llama that also reads pictures, as square tiles of a few tokens each."""

from collections.abc import Mapping
from typing import Any

from shoal.services.engine.models import llama
from shoal.services.engine.spec import ModelSpec, VisionSpec

ARCHITECTURES = {"SmolVLMForConditionalGeneration": "smolvlm"}

_USUAL = {
    "do_image_splitting": True, "do_normalize": True, "do_rescale": True, "do_resize": True,
    "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1, "rescale_factor": 1 / 255,
}  # fmt: skip
_MOST_TILES_ACROSS = 6  # that the vocabulary has names for


def describe(config: Any) -> ModelSpec:
    if config.model_type != "llama":
        raise ValueError(f"text model {config.model_type!r}")
    return llama.describe(config)


def describe_vision(config: Any, preparation: Mapping[str, Any]) -> VisionSpec:
    """From the whole configuration, and from preprocessor_config.json."""
    for name, usual in _USUAL.items():
        if preparation.get(name, usual) != usual:
            raise ValueError(f"{name} of {preparation[name]!r} in preprocessor_config.json")
    own = config.vision_config
    try:
        across = -(-int(preparation["size"]["longest_edge"]) // own.image_size)
        sampling = preparation.get("video_sampling") or {"fps": 1, "max_frames": 64}
        frames_per_s, most_frames = float(sampling["fps"]), int(sampling["max_frames"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("size or video_sampling in preprocessor_config.json") from error
    if not (1 <= across <= _MOST_TILES_ACROSS and frames_per_s > 0 and most_frames > 0):
        raise ValueError("size or video_sampling in preprocessor_config.json")
    tokens = (own.image_size // own.patch_size // config.scale_factor) ** 2
    layer = 4 * own.hidden_size**2 + 2 * own.hidden_size * own.intermediate_size
    connector = own.hidden_size * config.scale_factor**2 * config.text_config.hidden_size
    return VisionSpec(
        side=own.image_size,
        tokens=tokens,
        placeholder=config.image_token_id,
        longest_side=int(preparation["size"]["longest_edge"]),
        frames_per_s=frames_per_s,
        most_frames=most_frames,
        parameters=own.num_hidden_layers * layer + connector,
    )
