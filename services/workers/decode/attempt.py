"""One attempt at a request, as the value that a decode worker passes from stage to stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.model import Model
from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.recipes.checking import Checker
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.common.handoff_layout import HandoffLayout
from shoal.services.workers.common.layouts import layout_for
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.wire import to_range
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.logits_processor import LogitsProcessor
from shoal.services.workers.decode.reuse import PrefixKeys, PrefixReuse, prefix_keys
from shoal.services.workers.decode.sequence import DecodeSequence


@dataclass(frozen=True)
class Attempt:
    """The request, with everything that follows from it before any block is allocated."""

    request: pb.DecodeRequest
    deadline_s: float
    tokens: list[int]  # the prompt, then what earlier attempts answered
    image_tokens: int
    layout: HandoffLayout
    blocks: int  # to allocate at first
    keys: PrefixKeys
    order: pb.Order | None  # for the prefill worker, if the scheduler has chosen one
    drafter: Drafter | None


@dataclass(frozen=True)
class Prefilled:
    """How far the prompt has come before its first step on this worker."""

    report: Report
    computed: int  # tokens
    opening_rows: int = 0
    state_blocks: Sequence[int] = ()


def prepare_attempt(
    setup: WorkerSetup, model: Model, request: pb.DecodeRequest, deadline_s: float
) -> Attempt:
    """Does all the work that grows with the prompt's length. It is safe on any thread."""
    prompt, vocabulary = list(request.tokens), setup.spec.vocabulary
    tokens = [*prompt, *request.answer]
    recipe = {"exact": EXACT, **setup.profile.recipes}[request.placement.recipe]
    layout = layout_for(setup, model, recipe, prompt, [*map(to_range, request.keep)])
    blocks = layout.blocks_needed(len(prompt) + request.answer_tokens)
    drafter = None
    # Neither a recurrent state nor a grammar can roll back a rejected draft.
    if setup.speculative_tokens and not setup.spec.recurrence and not request.HasField("grammar"):
        drafter = Drafter(tokens, len(prompt) + request.max_tokens, vocabulary)
    return Attempt(
        request,
        deadline_s,
        tokens,
        sum(token >= vocabulary for token in prompt) if request.tiles else 0,
        layout,
        blocks,
        prefix_keys(setup, request, tokens, layout, blocks),
        _order(request) if request.placement.HasField("prefill") else None,
        drafter,
    )


def make_job(
    attempt: Attempt, prefix: PrefixReuse, prefilled: Prefilled, processor: LogitsProcessor | None
) -> DecodeJob:
    """Builds the job for the step loop, which takes over the attempt's tokens and drafter."""
    request, layout, blocks = attempt.request, attempt.layout, prefix.allocation.blocks
    sequence = DecodeSequence(
        tokens=attempt.tokens,
        blocks=blocks,
        computed=prefilled.computed,
        max_length=len(request.tokens) + request.max_tokens,
        room=layout.capacity(attempt.blocks),
        end_tokens=frozenset(request.end_tokens),
        tbt_target_s=request.tbt_target_s or None,
        opening=prefilled.opening_rows,
        narrow_from=layout.answer_model_start,
        scores_prompt=request.HasField("prompt_logprobs"),
        can_run_ahead=layout.has_one_table,
        drafter=attempt.drafter,
        checker=Checker(layout.recipe, prefix.filled) if layout.recipe.decode_repair else None,
    )
    sampling = SamplingParams(
        request.temperature, request.top_p, request.seed, request.top_k, request.min_p
    )
    bands = layout.bands(blocks, prefilled.report)
    return DecodeJob(
        sequence, sampling, processor, bands, prefilled.state_blocks, adapter=request.scope.adapter
    )


def _order(request: pb.DecodeRequest) -> pb.Order:
    return pb.Order(
        tokens=request.tokens,
        recipe=request.placement.recipe,
        scope=request.scope,
        deep_tokens=request.deep_tokens if request.HasField("deep_tokens") else None,
        share=request.placement.prefill_share,
        trace=request.trace,
        keep=request.keep,
        tiles=request.tiles,
    )
