"""The vision encoder, from `transformers`, and the images of one prompt."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.upload import sent
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.weights.tensors import Weights


@dataclass(eq=False)
class PromptImages:
    """One prompt's image tiles, and the embeddings of those that have been encoded.

    Prompts do not share embeddings, since a fast answer would reveal another request's images.
    """

    tiles: Mapping[int, bytes] = field(default_factory=dict)  # RGB, by their first positions
    encoded: dict[bytes, Tensor] = field(default_factory=dict)  # each [tokens, hidden]
    encoder_s: float = 0.0


class VisionEncoder:
    """Encodes image tiles into embeddings for the language model."""

    def __init__(self, folder: Path, device: Device, threads: int) -> None:
        from transformers import AutoConfig
        from transformers.models.smolvlm import modeling_smolvlm as library

        config: Any = AutoConfig.from_pretrained(folder, attn_implementation="sdpa")
        with torch.device("meta"):
            self._tower = library.SmolVLMVisionTransformer(config.vision_config).eval()
            self._connector = library.SmolVLMConnector(config).eval()
        weights = Weights(folder)
        for name, module in (("vision_model", self._tower), ("connector", self._connector)):
            stored = {
                key: weights.read(f"model.{name}.{key}", *meta.shape)
                for key, meta in module.state_dict().items()
            }
            on_device = {k: v.to(device.place, device.dtype, copy=True) for k, v in stored.items()}
            module.load_state_dict(on_device, assign=True)
            weights.require_all_read(f"model.{name}.")
        self._device = device
        self._threads = threads
        self._side = config.vision_config.image_size

    @torch.inference_mode()
    def encode(self, images: PromptImages, starts: Iterable[int]) -> None:
        """Encodes the tiles that start at these positions, unless they have been encoded."""
        new = {images.tiles[start] for start in starts} - images.encoded.keys()
        if not new:
            return
        started_s, usual_threads = time.perf_counter(), torch.get_num_threads()
        torch.set_num_threads(self._threads)  # the native kernels leave torch only one
        try:
            images.encoded |= {pixels: self._encode(pixels) for pixels in new}
        finally:
            torch.set_num_threads(usual_threads)
        self._device.synchronize()
        images.encoder_s += time.perf_counter() - started_s

    def _encode(self, pixels: bytes) -> Tensor:
        rgb = sent(torch.frombuffer(bytearray(pixels), dtype=torch.uint8), self._device.place)
        scaled = rgb.view(1, self._side, self._side, 3).permute(0, 3, 1, 2) / 127.5 - 1
        patches = self._tower(scaled.to(self._device.dtype)).last_hidden_state
        tokens: Tensor = self._connector(patches)[0]
        return tokens
