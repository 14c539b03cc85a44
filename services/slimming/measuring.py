"""Compares a narrow model with the full one, on the engine that will serve them."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

import torch
from torch.nn.functional import cross_entropy

from shoal.kernels.upload import upload
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.overfill import load_narrow
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.evaluation.local_engine import load_decoder
from shoal.services.evaluation.trials import mean_kl

PROMPT_TOKENS, ANSWER_TOKENS = 320, 64
_ROUNDS, _TIMED_TOKENS = 5, 32


@dataclass(frozen=True)
class Agreement:
    """How closely a model's predictions follow the full model's."""

    kl: float  # from the full model, in nats for each token
    top_1: float  # the share of positions at which the likeliest token is the full model's
    perplexity: float


@dataclass(frozen=True)
class Comparison:
    """The narrow model's quality and decode speed, beside the full model's."""

    full: Agreement
    overfill: Agreement  # the narrow model, after the full one's prefill
    alone: Agreement  # the narrow model, after its own prefill
    speed_ups: Sequence[float]  # of one stream's decode, in each round

    @property
    def speed_up(self) -> float:
        return median(self.speed_ups)


@torch.inference_mode()
def compare(
    model: Checkpoint, narrow: Checkpoint, device: Device, texts: Sequence[Sequence[int]]
) -> Comparison:
    """Compares the models on texts that are each a prompt and a teacher-forced continuation."""
    _, full = load_decoder(model, device, PROMPT_TOKENS + ANSWER_TOKENS)
    slim = load_narrow(narrow.folder, narrow.spec, full.model)
    blocks, start = range(full.model.cache.blocks), PROMPT_TOKENS - 1
    scores = []
    for tokens in texts:
        all_logits = []
        for prefiller, decoder in ((full, full), (full, slim), (slim, slim)):
            prefiller.step([SequenceChunk(tokens[:start], 0, blocks)])
            all_logits.append(decoder.logits(SequenceChunk(tokens[start:-1], start, blocks)))
        targets = upload(list(tokens[PROMPT_TOKENS:]), device.place)
        scores.append([_scores(all_logits[0], logits, targets) for logits in all_logits])
    means = [[*map(mean, zip(*per_text, strict=True))] for per_text in zip(*scores, strict=True)]
    agreements = [Agreement(kl, top_1, math.exp(loss)) for kl, top_1, loss in means]
    speed_ups = [_decode_s(full) / _decode_s(slim) for _ in range(1 + _ROUNDS)]
    return Comparison(agreements[0], agreements[1], agreements[2], speed_ups[1:])


def _scores(full: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor) -> list[float]:
    same = (logits.argmax(1) == full.argmax(1)).float().mean()
    return [mean_kl(full, logits), float(same), float(cross_entropy(logits, targets))]


def _decode_s(decoder: Decoder) -> float:
    blocks, started_s = range(decoder.model.cache.blocks), time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + _TIMED_TOKENS):
        decoder.step([SequenceChunk([0], position, blocks, SamplingParams())])
    return time.perf_counter() - started_s
