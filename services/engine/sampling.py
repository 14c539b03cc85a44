"""Picks the next token."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import Noise
from shoal.kernels.upload import upload

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_HOTTEST = 1e30  # within float32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


def sample_batch(
    logits: Tensor, draws: Sequence[tuple[Sampling, int]], noise: Noise | None
) -> Tensor:
    """A token for each row, given its sampling and position, without waiting for the device.

    `noise` is another generator than `sample` uses, so a seed gives other tokens with it.
    """
    if all(sampling.temperature < _GREEDY_BELOW for sampling, _ in draws):
        if logits.is_cpu:  # where numpy's is vectorised, and torch's is not
            return torch.from_numpy(logits.float().numpy().argmax(1))
        return logits.argmax(1)
    logits = logits.float()
    if noise is None:
        return torch.stack([sample(own, *draw) for own, draw in zip(logits, draws, strict=True)])
    # Rounding can carry a cumulative sum past 1, which must not cut a row that asked for no cut.
    settings = [
        (min(own.temperature, _HOTTEST), own.top_p if own.top_p < 1 else torch.inf)
        for own, _ in draws
    ]
    temperatures, top_ps = upload(settings, logits.device, torch.float32).split(1, dim=1)
    probabilities = (logits / temperatures.clamp_min(_GREEDY_BELOW)).softmax(1)
    if any(sampling.top_p < 1 for sampling, _ in draws):
        ranked, order = probabilities.sort(descending=True, stable=True)
        outside = ranked.cumsum(1) - ranked >= top_ps
        outside[:, 0].zero_()
        probabilities.scatter_(1, order, ranked.masked_fill_(outside, 0))
    keys = [int.from_bytes(_key(*draw), signed=True) for draw in draws]
    drawn = probabilities.div_(noise(upload(keys, logits.device), logits.shape[1])).argmax(1)
    return torch.where(temperatures[:, 0] < _GREEDY_BELOW, logits.argmax(1), drawn)


def sample(logits: Tensor, sampling: Sampling, position: int) -> Tensor:
    """The token at `position`, as a scalar on the logits' device.

    The noise depends only on the seed and the position, so neither batch company nor a
    retry changes the choice.
    """
    if sampling.temperature < _GREEDY_BELOW:
        return logits.argmax()
    probabilities = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        outside = ranked.cumsum(-1) - ranked >= sampling.top_p
        outside[0] = False
        probabilities.scatter_(0, order, ranked.masked_fill(outside, 0))
    generator = torch.Generator(logits.device).manual_seed(int.from_bytes(_key(sampling, position)))
    uniform = torch.rand(len(logits), generator=generator, device=logits.device)
    # A race of exponential clocks: unlike a cumulative sum, rounding rarely changes its winner.
    return (probabilities / -uniform.clamp_min_(1e-30).log_()).argmax()


def _key(sampling: Sampling, position: int) -> bytes:
    return hashlib.sha256(f"{sampling.seed} {position}".encode()).digest()[:8]
