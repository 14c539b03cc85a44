"""A GPU's decode loop, on the CPU: padded batches, each queued before the last is collected."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.reference.attention import ReferenceAttention
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs, Sampled
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.hardware.streams import Download
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.recipes.seams import run_repairs
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.runner import DecodeRunner
from shoal.services.workers.decode.sequence import DecodeSequence
from shoal.services.workers.decode.steps import DecodeStep
from support.models import BLOCKS, SHALLOW, TOKENS, load_engine
from support.services import LocalService, wait_until


def plan_singles(paging, block_size, frequencies):
    """The twin of the Triton kernels for single rows. Padding rows come last."""
    tables, starts = paging.tables.tolist(), paging.starts.tolist()
    lengths = [length for length in paging.lengths.tolist() if length]
    batch = [
        SequenceSlice([n - 1], tables[start:]) for n, start in zip(lengths, starts, strict=False)
    ]
    if not batch:
        return SimpleNamespace(write=lambda kv, pages: None, attend=lambda q, pages: torch.nan * q)
    live, twin = len(batch), ReferenceAttention(batch, block_size, frequencies)
    return SimpleNamespace(
        write=lambda kv, pages: twin.write(kv[:live], pages),
        attend=lambda q, pages, window: torch.cat(
            [twin.attend(q[:live], pages, window), torch.nan * q[live:]]
        ),
    )


def device_with_graphs(kind="cpu", dtype="float32"):
    device = open_device(kind, dtype)
    return replace(device, kernels=replace(device.kernels, plan_singles=plan_singles))


@pytest.fixture
def launched(monkeypatch):
    batches, real = [], DecodeGraphs.launch

    def noted(graphs, batch):
        batches.append(batch)
        return real(graphs, batch)

    monkeypatch.setattr(DecodeGraphs, "launch", noted)
    return batches


@pytest.fixture
def step(tiny):
    decoder = load_engine(tiny, device_with_graphs())[1]
    meter = Speedometer(decoder.model, 16, 64)
    core = DecodeCore(tiny.spec.layers, 16, 16, 4, 0, can_run_ahead=True)
    runner = DecodeRunner(decoder, decoder, run_repairs, DecodeGraphs(decoder, 4, 64))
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
    assert max(sum(isinstance(row.token, Sampled) for row in batch) for batch in launched) == 3


def test_blocks_stay_pinned_until_the_step_that_ran_ahead_has_ended(step, expected, monkeypatch):
    end_token, waits, real = expected([5], 3)[-1], itertools.count(1), Download.wait
    pool, collected = BlockPool(BlockManager(2, 1, lambda key, change: None)), threading.Event()

    def wait(download):
        if next(waits) == 4:  # the end token was the third, so this one is to be dropped
            collected.wait(30)
        return real(download)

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

    monkeypatch.setattr(Download, "wait", wait)
    asyncio.run(scenario())


def test_a_service_that_runs_ahead_answers_alike_through_preemption(tiny, launched, monkeypatch):
    """Both fit at first, and then outgrow the pool."""
    monkeypatch.setattr("shoal.services.workers.common.opening.open_device", device_with_graphs)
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
    assert len(launched) >= 300


def test_a_sampled_answer_that_is_audited_runs_ahead_only_after_its_first_64_tokens(
    tiny, launched, monkeypatch
):
    monkeypatch.setattr("shoal.services.workers.common.opening.open_device", device_with_graphs)
    with LocalService(tiny, SHALLOW, recipe="fast", audit_share=1, speculative_tokens=0) as service:
        service.generate(token_ids=TOKENS[:200], max_tokens=70, temperature=1, ignore_eos=True)
        wait_until(lambda: service.status()["audit"]["fast"]["answers"] == 1)
    assert [batch[0].position for batch in launched] == list(range(263, 269))
