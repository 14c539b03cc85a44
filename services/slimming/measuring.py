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
class Closeness:
    kl: float  # from the full model, in nats for each token
    top_1: float  # the share of places at which the likeliest token is the full model's
    perplexity: float


@dataclass(frozen=True)
class Comparison:
    full: Closeness
    overfill: Closeness  # the narrow model, after the full one's prefill
    alone: Closeness
    speed_ups: Sequence[float]  # of one stream's decode, in each round

    @property
    def speed_up(self) -> float:
        return median(self.speed_ups)


@torch.inference_mode()
def compare(
    model: Checkpoint, narrow: Checkpoint, device: Device, texts: Sequence[Sequence[int]]
) -> Comparison:
    """Each text is a prompt, and then the continuation that the models are led through."""
    _, full = load_decoder(model, device, PROMPT_TOKENS + ANSWER_TOKENS)
    slim = load_narrow(narrow.folder, narrow.spec, full.model)
    blocks, start = range(full.model.cache.blocks), PROMPT_TOKENS - 1
    scores = []
    for tokens in texts:
        each = []
        for prefiller, decoder in ((full, full), (full, slim), (slim, slim)):
            prefiller.step([SequenceChunk(tokens[:start], 0, blocks)])
            each.append(decoder.logits(SequenceChunk(tokens[start:-1], start, blocks)))
        following = upload(list(tokens[PROMPT_TOKENS:]), device.place)
        scores.append([_scores(each[0], logits, following) for logits in each])
    means = [[*map(mean, zip(*own, strict=True))] for own in zip(*scores, strict=True)]
    found = [Closeness(kl, top_1, math.exp(loss)) for kl, top_1, loss in means]
    speed_ups = [_decode_s(full) / _decode_s(slim) for _ in range(1 + _ROUNDS)]
    return Comparison(found[0], found[1], found[2], speed_ups[1:])


def _scores(full: torch.Tensor, own: torch.Tensor, following: torch.Tensor) -> list[float]:
    same = (own.argmax(1) == full.argmax(1)).float().mean()
    return [mean_kl(full, own), float(same), float(cross_entropy(own, following))]


def _decode_s(decoder: Decoder) -> float:
    blocks, started_s = range(decoder.model.cache.blocks), time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + _TIMED_TOKENS):
        decoder.step([SequenceChunk([0], position, blocks, SamplingParams())])
    return time.perf_counter() - started_s
