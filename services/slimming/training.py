"""Distils the full model into the narrow one, which continues from the full model's KV cache."""

import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import kl_div

from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import write_atomically

SEQUENCE_TOKENS = 384
BATCH = 2

_PROMPT_TOKENS = (64, 256)  # the least and the most of a sequence that the full model prefills
_PEAK_LEARNING_RATE = 6e-4
_WARM_UP_SHARE = 0.05
_SAVE_EVERY_S = 120
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def batch_for(text: Tensor, seed: int) -> Tensor:
    """Returns a batch of sequences from seeded places in the text."""
    rng = random.Random(seed)
    starts = [rng.randint(0, len(text) - SEQUENCE_TOKENS) for _ in range(BATCH)]
    return torch.stack([text[start : start + SEQUENCE_TOKENS] for start in starts])


class Distillation:
    """A training run. A step depends only on its number, so resuming does not change the result."""

    def __init__(self, narrow: Any, full: Any, text: Tensor, steps: int, saved: Path) -> None:
        self._narrow, self._full, self._text = narrow, full, text
        self._steps, self._saved = steps, saved
        self._parameters = dict(narrow.named_parameters())
        self._optimiser = torch.optim.AdamW(
            self._parameters.values(), betas=(0.9, 0.95), weight_decay=0, fused=True
        )
        self.done = 0

    def resume(self) -> bool:
        """Loads the saved weights and optimiser state, and returns whether there were any."""
        if not self._saved.exists():
            return False
        try:
            tensors = safetensors.torch.load_file(self._saved, str(self._text.device))
        except safetensors.SafetensorError as error:
            raise ShoalError(f"{self._saved} is damaged; delete it to start afresh") from error
        for name, parameter in self._parameters.items():
            parameter.data.copy_(tensors[name])
            self._optimiser.state[parameter] = {k: tensors[f"{name}/{k}"] for k in _ADAM_STATE}
        self.done = int(tensors["done"])
        return True

    def run(self, advance: Callable[[int], None]) -> None:
        """Trains to the last step, saving now and then. `advance` is told of the steps done."""
        advance(self.done)
        saved_s = time.monotonic()
        while self.done < self._steps:
            self._step()
            self.done += 1
            if time.monotonic() - saved_s >= _SAVE_EVERY_S:
                self._save()
                saved_s = time.monotonic()
            advance(1)

    def _step(self) -> None:
        from transformers import DynamicCache

        tokens, cache = batch_for(self._text, self.done), DynamicCache()
        answer_tokens = SEQUENCE_TOKENS - random.Random(-self.done - 1).randint(*_PROMPT_TOKENS)
        with torch.no_grad():
            teacher = self._full(tokens, None, None, cache, logits_to_keep=answer_tokens).logits
        cache.crop(-answer_tokens)
        with torch.autocast(tokens.device.type, torch.bfloat16, self._full.dtype == torch.bfloat16):
            logits = self._narrow(tokens[:, -answer_tokens:], None, None, cache).logits
        predicted, target = (
            each.flatten(0, 1).float().log_softmax(1) for each in (logits, teacher)
        )
        loss = kl_div(predicted, target, reduction="batchmean", log_target=True)
        if not loss.isfinite():
            raise ShoalError(f"training diverged at step {self.done + 1}; try --dtype float32")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0)
        warm_up = (self.done + 1) / (_WARM_UP_SHARE * self._steps)
        decay = 1 - self.done / self._steps
        self._optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * min(warm_up, decay)
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _save(self) -> None:
        tensors = {"done": torch.tensor(self.done)}
        for name, parameter in self._parameters.items():
            state = self._optimiser.state[parameter]
            tensors |= {name: parameter.data, **{f"{name}/{k}": state[k] for k in _ADAM_STATE}}
        write_atomically(self._saved, safetensors.torch.save(tensors))
