"""Compares the engine's predictions on real weights with those of `transformers` in float32."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.loadtest.bench.gpu.models import BLOCK_SIZE
from shoal.loadtest.bench.gpu.results import Failure, Figure, Finding
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.model import Model
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.engine.weights.tensors import Weights
from shoal.services.evaluation.flips import count_flips
from shoal.services.evaluation.sources import library_prose
from shoal.services.recipes.loading import linear_for
from shoal.services.recipes.recipe import Precision

_MOST_KL, _MOST_8_BIT_KL = 0.02, 0.3  # several times what rounding costs, so more shows a fault


class Oracle:
    """The model as `transformers` runs it, in float32 on the CPU."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoModelForCausalLM

        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.inference_mode()
    def logprobs(self, tokens: Sequence[int], rows: int) -> Tensor:
        """Returns the log-probabilities of what follows each of the last `rows` tokens."""
        logits: Tensor = self._model(torch.tensor([tokens]), logits_to_keep=rows).logits[0]
        return logits.log_softmax(1)


def prose_tokens(folder: Path, count: int) -> list[int]:
    """Returns the first tokens of some English prose."""
    return Tokenizer(folder).encode(library_prose())[:count]


def measure_fidelity(model: str, device: Device, length: int) -> Iterator[Finding]:
    """Yields what 16 bits, an fp8 cache and 8-bit matmuls each cost, on a prompt's second half."""
    checkpoint = open_checkpoint(model)
    tokens, half = prose_tokens(checkpoint.folder, length), length // 2
    expected = Oracle(checkpoint.folder).logprobs(tokens, length - half)
    variants: dict[str, tuple[Device, Precision]] = {
        device.dtype_name: (device, "full"),
        "int8 matmuls": (device, "int8"),
    }
    if device.kernels.fp8_linear is not None or device.place.type == "cpu":
        variants |= {"fp8 matmuls": (device, "fp8"), "fp8 cache": (device.with_fp8_cache(), "full")}
    for name, (variant, precision) in variants.items():
        loader = ModelLoader(Weights(checkpoint.folder), checkpoint.spec, variant)
        cache = PagedCache(checkpoint.spec, -(-length // BLOCK_SIZE), BLOCK_SIZE, variant)
        decoder = Decoder(
            Model(loader, linear_for(precision, variant.kernels), cache), loader.head()
        )
        decoder.step([first := SequenceChunk(tokens[:half], 0, range(cache.blocks))])
        logits = decoder.logits(replace(first, tokens=tokens[half:], start=half)).cpu()
        kl = float((expected.exp() * (expected - logits.log_softmax(1))).sum(1).mean())
        same = float((logits.argmax(1) == expected.argmax(1)).float().mean())
        flips = count_flips(expected, logits)
        flipped = f"{flips.flipped_tokens} of {flips.sure_tokens} sure ones flip"
        note = f"{same:.1%} of top tokens stay; {flipped}"
        yield Figure(f"KL from transformers, {name}", kl, "nats", note)
        if not kl < (_MOST_KL if name == device.dtype_name else _MOST_8_BIT_KL):
            yield Failure(name, f"a KL of {kl:.3g} is more than rounding explains")
