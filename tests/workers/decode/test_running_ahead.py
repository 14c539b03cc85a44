"""A GPU's decode loop, on the CPU: padded batches, each queued before the last is collected."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs, GraphLimits
from shoal.services.engine.hardware.streams import Fence
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.recipes.seams import run_repairs
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.grammar import GrammarMatcher
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.runner import DecodeRunner
from shoal.services.workers.decode.sequence import DecodeSequence
from shoal.services.workers.decode.steps import DecodeStep
from support.methods import CHECKED, METHODS, profile_of
from support.models import BLOCKS, TOKENS, load_engine, save_tiny_model
from support.recorded import device_with_graphs, use_graphs
from support.services import LocalService, wait_until


@pytest.fixture
def launched(monkeypatch):
    """The plans that were launched."""
    plans, real = [], DecodeRunner.launch

    def noted(runner, plan, jobs):
        plans.append(plan)
        return real(runner, plan, jobs)

    monkeypatch.setattr(DecodeRunner, "launch", noted)
    return plans


def following(plan):
    return sum(rows.follows_row is not None for rows in plan.sequences)


@pytest.fixture
def step(tiny):
    decoder = load_engine(tiny, device_with_graphs(dtype="float32"))[1]
    meter = Speedometer(decoder.model, 16, 64)
    core = DecodeCore(tiny.spec.layers, 16, 16, 4, 0, can_run_ahead=True)
    graphs = DecodeGraphs(decoder.model, GraphLimits(4, 64, 0))
    runner = DecodeRunner(decoder, decoder, run_repairs, graphs)
    return DecodeStep(core, runner, meter, StepTimer())


def job_of(prompt, blocks, count, end_tokens=()):
    sequence = DecodeSequence(
        [*prompt], blocks, 0, len(prompt) + count, 16 * len(blocks), end_tokens
    )
    return DecodeJob(sequence, SamplingParams())


def test_jobs_that_come_and_go_get_the_tokens_of_plain_steps(step, expected, launched):
    prompts = [TOKENS[:5], TOKENS[10:50], TOKENS[60:61], TOKENS[70:82]]
    answers = [expected(prompt, 12) for prompt in prompts]
    arrivals = {
        0: job_of(prompts[0], [3, 1], 12),
        3: job_of(prompts[1], [9, 8, 7, 6], 12, end_tokens=[answers[1][4]]),
        4: job_of(prompts[2], [0], 1),
        9: job_of(prompts[3], [2], 12),  # which runs out of blocks
    }
    jobs, sent = [], {job: [] for job in arrivals.values()}
    for call in range(30):
        jobs += [arrivals[call]] if call in arrivals else []
        for job, progress in step(jobs).items():
            sent[job] += [token.id for token in progress.update]
            if progress.last:
                jobs.remove(job)
    assert list(sent.values()) == [answers[0], answers[1][:5], answers[2][:1], answers[3][:5]]
    assert not step.running()
    assert max(map(following, launched)) >= 2
    assert all(plan.runs_ahead for plan in launched)


def test_blocks_stay_pinned_until_the_step_that_ran_ahead_has_ended(step, expected, monkeypatch):
    end_token, waits, real = expected([5], 3)[-1], itertools.count(1), Fence.wait
    pool, collected = BlockPool(BlockManager(2, 1, lambda key, change: None)), threading.Event()

    def wait(fence):
        if next(waits) == 4:  # the end token was the third, so this one is to be dropped
            collected.wait(30)
        return real(fence)

    async def scenario():
        loop = StepLoop(step, lambda: None, StepTimer(), step.running)
        stepping = asyncio.create_task(loop.run())
        async with pool.allocate(AllocationRequest(2)) as allocation:
            tokens = loop.submit(job_of([5], allocation.blocks, 9, [end_token]), allocation)
            assert len([token async for token in tokens]) == 3
        assert pool.pinned == 2
        collected.set()
        async with asyncio.timeout(30), pool.allocate(AllocationRequest(2)):
            stepping.cancel()

    monkeypatch.setattr(Fence, "wait", wait)
    asyncio.run(scenario())


def test_a_service_that_runs_ahead_answers_alike_through_preemption(tiny, launched, monkeypatch):
    """Both fit at first, and then outgrow the pool."""
    use_graphs(monkeypatch)
    prompts, options = [TOKENS[:240], TOKENS[300:540]], {"max_context": 1024, "max_batch": 3}
    options["speculative_tokens"] = 0

    def ask(prompt):
        return service.generate(token_ids=prompt, max_tokens=300, ignore_eos=True)

    with LocalService(tiny, cache_gib=2**-10, **options) as service, ThreadPoolExecutor() as pool:
        replies = list(pool.map(ask, prompts))
        service.wait_for_rest()
    assert sorted(reply.report.retries for reply in replies) == [0, 1]
    plain = load_engine(tiny)[1]
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = plain.logits(SequenceChunk([*prompt, *reply.token_ids[:-1]], 0, BLOCKS))[-300:]
        assert list(reply.token_ids) == logits.argmax(1).tolist()
    assert sum(map(following, launched)) >= 500


REQUESTS = [
    {"token_ids": TOKENS[:9], "prompt_logprobs": 1},
    {"token_ids": TOKENS[:50], "repetition_penalty": 2, "presence_penalty": 1, "logprobs": 2},
    {"token_ids": TOKENS[50:250], "temperature": 1, "seed": 3, "regex": "[a-z ]{200}"},
    {"token_ids": TOKENS[250:550], "temperature": 1, "seed": 4, "logprobs": 0},
]


def answers(service, recipes):
    """Sends every request under every recipe, several at once."""

    def ask(recipe, fields):
        options = {"max_tokens": 12, "ignore_eos": "regex" not in fields, "deterministic": True}
        reply = service.generate(recipe=recipe, **options, **fields)
        numbers = [one.chosen.logprob for one in (*reply.logprobs, *reply.prompt_logprobs)]
        return [*reply.token_ids, reply.report.mended_tokens, *numbers]

    with ThreadPoolExecutor(5) as pool:
        asked = [("exact", REQUESTS[0]), *itertools.product(recipes, REQUESTS[1:])]
        replies = [*pool.map(ask, *zip(*asked, strict=True))]
    service.wait_for_rest()
    return replies


@pytest.fixture(scope="module")
def one_key_head(checkpoint, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("mqa"), checkpoint, num_key_value_heads=1)
    return open_checkpoint(str(folder))


@pytest.mark.parametrize(
    ("family", "recipes", "options"),
    [
        ("qwen3", {"checked": CHECKED, "speed": METHODS["speed"]}, {}),
        (None, {"checked": CHECKED}, {"decode_tp": 2}),
        pytest.param(
            "qwen3", {"checked": CHECKED}, {"prefill_tp": 4, "decode_tp": 2}, marks=pytest.mark.long
        ),
        ("qwen3_5", {}, {"max_batch": 2}),
    ],
    ids=["checked and banded", "ranks that share a head", "four ranks and two", "hybrid"],
)
def test_recorded_steps_that_run_ahead_answer_as_plain_ones(
    tiny_of, one_key_head, family, recipes, options, launched, monkeypatch
):
    model, names = tiny_of(family) if family else one_key_head, ["exact", *recipes]
    profile, common = profile_of(model.spec, recipes), {"chunk_tokens": 128, "audit_share": 1}
    with LocalService(model, profile, short_prompt_tokens=64, **common) as service:
        expected = answers(service, names)
    use_graphs(monkeypatch)
    real, asked = GrammarMatcher.allowed, itertools.count()
    monkeypatch.setattr(  # every third mask is late
        GrammarMatcher, "allowed", lambda *given: real(*given) if next(asked) % 3 else None
    )
    with LocalService(model, profile, short_prompt_tokens=64, **common, **options) as service:
        for reply, plain in zip(answers(service, names), expected, strict=True):
            assert reply == pytest.approx(plain, abs=1e-3)
        if recipes:
            wait_until(lambda: service.status()["audit"]["checked"]["answers"])
    assert sum(map(following, launched)) > 10
    assert any(plan.repairs and plan.runs_ahead for plan in launched) == bool(recipes)
