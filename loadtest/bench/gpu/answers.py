"""Starts the real service, and checks its answers against `transformers`."""

import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shoal.client import Client
from shoal.loadtest.bench.gpu.checkpoints import write_random_llama
from shoal.loadtest.bench.gpu.fidelity import Oracle, prose_tokens
from shoal.loadtest.bench.gpu.models import TINY
from shoal.loadtest.bench.gpu.results import Failure, Figure, Finding
from shoal.loadtest.service import running_service
from shoal.services.config.settings import Settings
from shoal.services.engine.weights.checkpoint import find_weights, read_spec

_ANSWER_TOKENS, _SHORT_TOKENS = 24, 40
_MOST_GAP = 1.0  # in nats; rounding moves a logit by tenths, and a wrong token is several behind
_PATTERN = "[a-z ]{12}"


def check_answers(model: str, length: int, **changes: Any) -> Iterator[Finding]:
    """Sends a mixed batch to a service with these settings, twice, so the second hits its cache."""
    settings = Settings(model=model, handoff="always", **changes)
    folder = find_weights(model)
    tokens = prose_tokens(folder, min(length, read_spec(model).context - _ANSWER_TOKENS))
    prompts = [tokens[:_SHORT_TOKENS], tokens, tokens[len(tokens) // 3 :]]
    with (
        running_service(settings, "serve") as service,
        Client(service.grpc) as client,
        ThreadPoolExecutor(len(prompts) + 1) as pool,
    ):
        yield Figure("start of the service", service.start_s, "s")

        def ask(prompt: list[int]) -> Any:
            return client.generate(
                prompt, max_tokens=_ANSWER_TOKENS, ignore_eos=True, temperature=0, logprobs=1
            )

        constrained = pool.submit(client.generate, "Say", regex=_PATTERN, frequency_penalty=1)
        replies = [*pool.map(ask, prompts), *pool.map(ask, prompts)]
        if not re.fullmatch(_PATTERN, text := constrained.result().text):
            yield Failure("a grammar", f"{text!r} does not match {_PATTERN}")
    report = replies[1].report
    yield f"the long prompt took the recipe {report.recipe}, over {report.transport}"
    if settings.transport != "auto" and report.transport != settings.transport:
        yield Failure("the handoff", f"it went over {report.transport}, not {settings.transport}")

    oracle, gaps = Oracle(folder), []
    for prompt, reply in zip(prompts * 2, replies, strict=True):
        expected = oracle.logprobs([*prompt, *reply.token_ids[:-1]], _ANSWER_TOKENS)
        chosen = expected[range(_ANSWER_TOKENS), list(reply.token_ids)]
        reported = torch.tensor([token.chosen.logprob for token in reply.logprobs])
        gaps.append(torch.maximum(expected.amax(1) - chosen, (reported - chosen).abs()))
    gap = float(torch.cat(gaps).max())
    yield Figure("largest gap from transformers' log-probabilities", gap, "nats")
    if not gap < _MOST_GAP:
        yield Failure("the answers", f"a token is {gap:.3g} nats from what transformers gives")


def check_ranks(tokenizer_from: str, device: str) -> Iterator[Finding]:
    """Checks a decode worker of two ranks that share a key-value head, on random weights."""
    if device == "cuda" and torch.cuda.device_count() < 2:
        yield "skipped: it needs two GPUs"
        return
    spec = replace(TINY, vocabulary=read_spec(tokenizer_from).vocabulary)
    with tempfile.TemporaryDirectory() as folder:
        write_random_llama(Path(folder), spec, tokenizer_from, "cpu", deviation=0.3)
        split = {"prefill": 0, "decode_tp": 2, "dtype": "float32", "recipes": ["exact"]}
        yield from check_answers(folder, spec.context, device=device, **split)
