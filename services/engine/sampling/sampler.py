"""Samples the next token, with noise that depends only on the seed and the position."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import Noise
from shoal.kernels.upload import upload

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_MAX_TEMPERATURE = 1e30  # within float32


@dataclass(frozen=True)
class SamplingParams:
    """How to sample a token. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0  # 0 keeps them all
    min_p: float = 0.0  # as a share of the likeliest token's probability


def sample_batch(
    logits: Tensor, draws: Sequence[tuple[SamplingParams, int]], noise: Noise | None
) -> Tensor:
    """Samples a token for each row, given its parameters and position, without a host sync.

    `noise` is a different generator from that of `sample`, so a seed gives other tokens with it.
    """
    if all(sampling.temperature < _GREEDY_BELOW for sampling, _ in draws):
        if logits.is_cpu:  # where numpy's is vectorised, and torch's is not
            return torch.from_numpy(logits.float().numpy().argmax(1))
        return logits.argmax(1)
    logits = _top_k_min_p(logits.float(), [sampling for sampling, _ in draws])
    if noise is None:
        return torch.stack([sample(row, *draw) for row, draw in zip(logits, draws, strict=True)])
    capped = [[min(sampling.temperature, _MAX_TEMPERATURE)] for sampling, _ in draws]
    temperatures = upload(capped, logits.device, torch.float32)
    probabilities = (logits / temperatures.clamp_min(_GREEDY_BELOW)).softmax(1)
    if top_ps := {row: [params.top_p] for row, (params, _) in enumerate(draws) if params.top_p < 1}:
        rows = upload(list(top_ps), logits.device)
        limits = upload(list(top_ps.values()), logits.device, torch.float32)
        probabilities[rows] = _top_p(probabilities[rows], limits)
    keys = [int.from_bytes(_noise_key(*draw), signed=True) for draw in draws]
    drawn = probabilities.div_(noise(upload(keys, logits.device), logits.shape[1])).argmax(1)
    return torch.where(temperatures[:, 0] < _GREEDY_BELOW, logits.argmax(1), drawn)


def _top_k_min_p(logits: Tensor, samplings: Sequence[SamplingParams]) -> Tensor:
    """Applies top-k and min-p, each of which sets a floor under a row's logits."""
    ks = [params.top_k if params.top_k < logits.shape[1] else 0 for params in samplings]
    if not any(ks) and not any(params.min_p for params in samplings):
        return logits
    best = logits.topk(max(*ks, 1)).values
    kth = best.gather(1, upload([[max(k - 1, 0)] for k in ks], logits.device))
    gaps = [
        [0.0 if k else -math.inf, _min_p_gap(params)]
        for k, params in zip(ks, samplings, strict=True)
    ]
    floors = torch.cat([kth, best[:, :1]], 1) + upload(gaps, logits.device, torch.float32)
    return logits.masked_fill(logits < floors.amax(1, keepdim=True), -math.inf)


def _top_p(probabilities: Tensor, top_p: Tensor | float) -> Tensor:
    """Zeroes all but the likeliest that add up to `top_p`, along the last axis."""
    ranked, order = probabilities.sort(descending=True, stable=True)
    outside = ranked.cumsum(-1) - ranked >= top_p
    outside[..., 0].zero_()
    return ranked.scatter(-1, order, ranked.masked_fill(outside, 0))


def _min_p_gap(sampling: SamplingParams) -> float:
    temperature = min(sampling.temperature, _MAX_TEMPERATURE)
    return temperature * math.log(sampling.min_p) if sampling.min_p else -math.inf


def sample(logits: Tensor, sampling: SamplingParams, position: int) -> Tensor:
    """Samples the token at `position`, as a scalar on the logits' device.

    The noise depends only on the seed and the position, so neither the rest of the batch nor a
    retry changes the choice.
    """
    if sampling.temperature < _GREEDY_BELOW:
        return logits.argmax()
    probabilities = (logits / min(sampling.temperature, _MAX_TEMPERATURE)).softmax(-1)
    if sampling.top_p < 1:
        probabilities = _top_p(probabilities, sampling.top_p)
    seed = int.from_bytes(_noise_key(sampling, position))
    generator = torch.Generator(logits.device).manual_seed(seed)
    uniform = torch.rand(len(logits), generator=generator, device=logits.device)
    # The Gumbel-max trick: unlike with a cumulative sum, rounding rarely changes the winner.
    return (probabilities / -uniform.clamp_min_(1e-30).log_()).argmax()


def _noise_key(sampling: SamplingParams, position: int) -> bytes:
    return hashlib.sha256(f"{sampling.seed} {position}".encode()).digest()[:8]
