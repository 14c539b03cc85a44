"""Measures what two presets need: each layer's importance, and each head's sparse pattern."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice
from shoal.kernels.reference.matmul import Stepwise, TorchLinear
from shoal.kernels.upload import upload
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.layers.rope import Rotation
from shoal.services.engine.model import LayerView
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.recipes.recipe import BLOCKS, FIRST_ROWS, LINES, WINDOW, Recipe
from shoal.services.recipes.sparsity import SparseBlockSelector, patterned

_ANSWER_TOKENS = 32
_CHUNK_TOKENS = 4096
_COMPARED_TOKENS = 4 * SPARSE_BLOCK
_PATTERNS = WINDOW + BLOCKS + LINES  # the cheapest first, to win a tie


def layer_importance(
    loader: ModelLoader,
    decoder: Decoder,
    prompts: Iterable[Sequence[int]],
    advance: Callable[[int], None],
) -> tuple[float, ...]:
    """Measures each layer's importance to prefill as POP does, in shares that sum to 1.

    A gate scales what each layer adds to the prompt's rows. A layer's importance is the squared
    gradient at its gate of the loss on an answer that the model sampled.
    """
    spec, model = loader.spec, decoder.model
    plain = partial(Stepwise, product=TorchLinear)  # gradients pass only through torch's matmuls
    kernels = replace(loader.device.kernels, grouped_linear=None)
    loader = replace(loader, device=replace(loader.device, kernels=kernels))
    layers = [loader.attention_layer(index, plain) for index in range(spec.layers)]
    head = loader.head(plain)
    total = torch.zeros(spec.layers)
    for seed, prompt in enumerate(prompts):
        tokens = _append_answer(decoder, prompt, seed)
        gates = torch.zeros(spec.layers, device=model.device.place, requires_grad=True)
        hidden = model.embed(tokens)
        is_gated = hidden.new_zeros(len(tokens), 1)
        is_gated[FIRST_ROWS : len(prompt) - 1] = 1
        for index, (layer, gate) in enumerate(zip(layers, gates, strict=True)):
            rotation = Rotation(range(len(tokens)), model.frequencies_of(index))
            window = spec.attention(index).window
            attended = _attend(*layer.project(hidden), rotation, window, layer.sinks)
            output = layer.mix(hidden, attended)
            hidden = output + gate * is_gated * (output - hidden)
        logits = head(hidden[len(prompt) - 1 : -1]).float()
        loss = cross_entropy(logits, upload(tokens[len(prompt) :], logits.device))
        total += torch.autograd.grad(loss, gates)[0].square().cpu()
        advance(1)
    return tuple(round(share, 5) for share in (total / total.sum()).tolist())


def _append_answer(decoder: Decoder, prompt: Sequence[int], seed: int) -> list[int]:
    tokens, start = list(prompt), 0
    blocks, sampling = range(decoder.model.cache.blocks), SamplingParams(temperature=1, seed=seed)
    for _ in range(_ANSWER_TOKENS):
        chunk = SequenceChunk(tokens[start:], start, blocks, sampling)
        tokens, start = tokens + decoder.step([chunk]), chunk.end
    return tokens


def _attend(
    queries: Tensor, kv: Tensor, rotation: Rotation, window: int | None, sinks: Tensor | None
) -> Tensor:
    """Runs causal attention without the cache, so that gradients pass."""
    parts = rotation(queries), rotation(kv[:, 0]), kv[:, 1].float()
    q, k, v = (part.transpose(0, 1)[None] for part in parts)
    mask = q.new_ones(len(kv), len(kv), dtype=torch.bool).tril_().triu_(1 - (window or len(kv)))
    if sinks is not None:  # each is the score of one more key, which is zero, as its value is
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        scores = torch.where(mask, 0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([scores, sinks[:, None, None].expand(-1, len(kv), 1)], dim=2)
    attended = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return attended[0].transpose(0, 1).to(queries.dtype)


@torch.inference_mode()
def head_patterns(
    decoder: Decoder, prompts: Iterable[Sequence[int]], advance: Callable[[int], None]
) -> tuple[str, ...]:
    """Runs MInference's search for each head's pattern, whose output is nearest the dense one."""
    errors = []
    for prompt in prompts:
        errors.append(_pattern_errors(decoder, prompt))
        advance(1)
    bests = torch.stack(errors).sum(0).argmin(1).tolist()
    return tuple("".join(_PATTERNS[best] for best in heads) for heads in bests)


def _pattern_errors(decoder: Decoder, prompt: Sequence[int]) -> Tensor:
    """Returns the squared errors at the prompt's end: [layers, patterns, heads]."""
    model, blocks = decoder.model, range(decoder.model.cache.blocks)
    end = len(prompt) // SPARSE_BLOCK * SPARSE_BLOCK
    span = range(end - _COMPARED_TOKENS, end)
    selector = SparseBlockSelector(model, span, blocks, {})
    batch = model.plan([SequenceSlice(span, blocks)])
    errors = []

    def watch(view: LayerView) -> None:
        pages = model.cache.layers[view.index]
        sight = selector.sight(view.index, view.queries, pages)
        dense = batch.attend(view.queries, pages).float()
        for pattern in _PATTERNS:
            sparse = batch.attend(
                view.queries, pages, None, patterned(pattern, sight, Recipe.density)
            )
            errors.append((sparse - dense).square().sum((0, 2)))

    for start in range(0, span.start, _CHUNK_TOKENS):
        decoder.step(
            [SequenceChunk(prompt[start : min(start + _CHUNK_TOKENS, span.start)], start, blocks)]
        )
    decoder.step([SequenceChunk(prompt[span.start : end], span.start, blocks)], watch)
    return torch.stack(errors).view(model.spec.layers, len(_PATTERNS), -1)
