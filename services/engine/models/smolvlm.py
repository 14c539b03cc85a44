"""SmolVLM2: a Llama that also reads images, as square tiles of a few tokens each."""

from collections.abc import Mapping
from typing import Any

from shoal.services.engine.models import llama
from shoal.services.engine.spec import ModelSpec, VisionSpec

ARCHITECTURES = {"SmolVLMForConditionalGeneration": "smolvlm"}

_SUPPORTED_PREPROCESSING = {
    "do_image_splitting": True, "do_normalize": True, "do_rescale": True, "do_resize": True,
    "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1, "rescale_factor": 1 / 255,
}  # fmt: skip
_MAX_TILES_ACROSS = 6  # the vocabulary has row and column tokens for no more


def describe(config: Any) -> ModelSpec:
    if config.model_type != "llama":
        raise ValueError(f"text model {config.model_type!r}")
    return llama.describe(config)


def describe_vision(config: Any, preprocessor: Mapping[str, Any]) -> VisionSpec:
    """Describes the encoder, from the whole configuration and preprocessor_config.json."""
    for name, supported in _SUPPORTED_PREPROCESSING.items():
        if preprocessor.get(name, supported) != supported:
            raise ValueError(f"{name} of {preprocessor[name]!r} in preprocessor_config.json")
    vision = config.vision_config
    try:
        across = -(-int(preprocessor["size"]["longest_edge"]) // vision.image_size)
        sampling = preprocessor.get("video_sampling") or {"fps": 1, "max_frames": 64}
        frames_per_s, most_frames = float(sampling["fps"]), int(sampling["max_frames"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("size or video_sampling in preprocessor_config.json") from error
    if not (1 <= across <= _MAX_TILES_ACROSS and frames_per_s > 0 and most_frames > 0):
        raise ValueError("size or video_sampling in preprocessor_config.json")
    tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    layer = 4 * vision.hidden_size**2 + 2 * vision.hidden_size * vision.intermediate_size
    connector = vision.hidden_size * config.scale_factor**2 * config.text_config.hidden_size
    return VisionSpec(
        side=vision.image_size,
        tokens=tokens,
        placeholder=config.image_token_id,
        longest_side=int(preprocessor["size"]["longest_edge"]),
        frames_per_s=frames_per_s,
        most_frames=most_frames,
        parameters=vision.num_hidden_layers * layer + connector,
    )
