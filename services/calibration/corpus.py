"""Calibration text, which the model writes itself so that nothing has to be downloaded."""

import random
from collections.abc import Callable
from dataclasses import replace

from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.infra.errors import ShoalError

_TOPICS = (
    "the history of navigation", "how vaccines work", "a city's water supply", "the rules of chess",
    "growing vegetables", "interest rates", "a volcanic eruption", "learning a language", "jazz",
    "an election campaign", "database indexes", "a mountain rescue", "ancient Egypt",
    "renting a flat", "the solar system", "a football final", "baking bread", "a court case",
    "bird migration", "electric cars", "a hospital ward", "medieval trade", "photography",
    "a software outage",
)  # fmt: skip
_REQUESTS = (
    "Write an encyclopedia article about {}, with names, dates and figures.",
    "Tell a story, with dialogue, that involves {}.",
    "Write a Python program that has to do with {}.",
    "Write a news report on {}.",
    "Explain {} step by step to a beginner.",
    "Write an email to a colleague about {}, with reference numbers and deadlines.",
    "Give a JSON document, then a table, with data on {}.",
    "Write questions and answers about {}.",
)
DOCUMENT_TOKENS = 1024
FEWEST_TOKENS = 2 * DOCUMENT_TOKENS
_PASSAGE_TOKENS = 144
_PASSAGE_CACHE_TOKENS = 224  # for a passage and the request for it
WRITERS = 64  # the most passages that are generated in one batch
_CHARS_PER_TOKEN = 12  # generous, so that a slice of text surely fills a document


def cache_tokens(affordable: int) -> int:
    """Returns the cache size to use: no more than a batch needs, and enough for a document."""
    return max(min(affordable, WRITERS * _PASSAGE_CACHE_TOKENS), 2 * DOCUMENT_TOKENS)


def write_text(
    decoder: Decoder, tokenizer: Tokenizer, tokens: int, advance: Callable[[int], None]
) -> str:
    """Generates at least so many tokens, in short passages. `advance` is told of the progress."""
    requests = [request.format(topic) for topic in _TOPICS for request in _REQUESTS]
    random.Random(0).shuffle(requests)
    cache = decoder.model.cache
    count = -(-tokens // _PASSAGE_TOKENS)
    batch_size = cache.blocks * cache.block_size // _PASSAGE_CACHE_TOKENS
    passages: list[str] = []
    for first in range(0, count, batch_size):
        seeds = range(first, min(first + batch_size, count))
        prompts = [tokenizer.encode_request(requests[seed % len(requests)]) for seed in seeds]
        passages += map(tokenizer.decode, _generate(decoder, prompts, seeds, advance))
    return "\n\n".join(passages)


def _generate(
    decoder: Decoder, prompts: list[list[int]], seeds: range, advance: Callable[[int], None]
) -> list[list[int]]:
    blocks_each = _PASSAGE_CACHE_TOKENS // decoder.model.cache.block_size
    chunks = [
        SequenceChunk(
            prompt[_PASSAGE_TOKENS - _PASSAGE_CACHE_TOKENS :],
            0,
            range(index * blocks_each, (index + 1) * blocks_each),
            SamplingParams(temperature=0.9, seed=seed),
        )
        for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
    ]
    written: list[list[int]] = [[] for _ in chunks]
    for _ in range(_PASSAGE_TOKENS):
        for passage, token in zip(written, decoder.step(chunks), strict=True):
            passage.append(token)
        chunks = [
            replace(chunk, tokens=passage[-1:], start=chunk.end)
            for chunk, passage in zip(chunks, written, strict=True)
        ]
        advance(len(chunks))
    return written


def documents(tokenizer: Tokenizer, text: str, tokens: int) -> list[str]:
    """Cuts about so many tokens of the text into documents. A longer text is sampled evenly."""
    wanted = -(-tokens // DOCUMENT_TOKENS)
    slice_chars = DOCUMENT_TOKENS * _CHARS_PER_TOKEN
    if len(text) > wanted * slice_chars:
        starts = [index * (len(text) // wanted) for index in range(wanted)]
        pieces = [tokenizer.encode(text[at : at + slice_chars], whole=False) for at in starts]
    else:
        whole = tokenizer.encode(text, whole=False)
        if len(whole) < FEWEST_TOKENS:
            raise ShoalError(
                f"text: it has {len(whole)} tokens, and calibration needs at least {FEWEST_TOKENS}"
            )
        step = max(len(whole) // wanted, DOCUMENT_TOKENS)
        pieces = [whole[at : at + step] for at in range(0, len(whole), step)][:wanted]
    return [tokenizer.decode(piece[:DOCUMENT_TOKENS]) for piece in pieces]
