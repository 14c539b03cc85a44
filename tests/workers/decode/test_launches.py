"""Counts the host's waits and launches in a GPU's decode steps, with each feature on."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from shoal.loadtest.bench.gpu.models import TINY, random_engine
from shoal.proto import worker_pb2 as pb
from shoal.services.engine.graphs import DecodeGraphs, GraphLimits, Repairs
from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.spec import RecurrenceSpec
from shoal.services.recipes.checking import Checker
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.seams import run_repairs, seams_at
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.logits_processor import LogitsProcessor
from shoal.services.workers.decode.runner import DecodeRunner
from shoal.services.workers.decode.sequence import DecodeSequence
from shoal.services.workers.decode.steps import DecodeStep
from support.meta import Launches, Waits, meta_device

PROMPT, STEPS = [0] * 40, 4
RECURRENCE = RecurrenceSpec(frozenset({0}), 1, 2, 16, 16, 4)
MASK = torch.ones(TINY.vocabulary, dtype=torch.bool)
# The most launches in a step beside its graphs, for any batch and any number of layers.
LAUNCHES = {
    "": 5,
    "sampling": 29,
    "penalties": 15,
    "logprobs": 11,
    "grammar": 8,
    "audit": 6,
    "check": 9,
    "repair": 10,
    "prompt": 5,
    "draft": 4,
    "hybrid": 5,
    "hybrid sampling penalties logprobs grammar": 48,
    "sampling penalties logprobs grammar audit repair prompt": 54,
    "sampling penalties logprobs check draft": 48,
}


def job_with(features, index):
    computed = 3 if "prompt" in features and index else len(PROMPT) - 1
    sequence = DecodeSequence([*PROMPT], range(4), computed, 64, 64)
    if "hybrid" in features:
        sequence.tokens, sequence.computed = [0], 0
    if "draft" in features:
        sequence.drafter = Drafter(PROMPT, 64, TINY.vocabulary)
    if {"check", "repair"} & features:
        sequence.checker = Checker(Recipe(1, decode_repair=8), bytearray([1] * len(PROMPT)))
        sequence.checker.threshold *= -1 if "repair" in features else 1  # every weight reads as 0
    request = pb.DecodeRequest(tokens=sequence.tokens)
    if "penalties" in features:
        request.penalties.MergeFrom(pb.Penalties(repetition_penalty=2, logit_bias={1: 1}))
        request.penalties.bad_words.add(tokens=[1])
    if "logprobs" in features:
        request.logprobs = 1 + index
    grammar = SimpleNamespace(allowed=lambda timeout_s: MASK, advance=lambda tokens: None)
    processor = LogitsProcessor(request, grammar if "grammar" in features else None, len(MASK))
    sampling = SamplingParams(0.7, 0.9, index, 20) if "sampling" in features else SamplingParams()
    return DecodeJob(sequence, sampling, processor, preferred=[] if "audit" in features else None)


def events_by_step(monkeypatch, features, streams, layers):
    events, is_hybrid = [], "hybrid" in features
    spec = replace(TINY, layers=layers, recurrence=RECURRENCE if is_hybrid else None)
    decoder = random_engine(spec, 4, meta_device(monkeypatch, events))[1]
    model = decoder.model
    repairs = None if is_hybrid else Repairs(model, [1], partial(seams_at, model))
    graphs = DecodeGraphs(model, GraphLimits(4, 64, 64), repairs)
    meter = SimpleNamespace(speed=PrefillSpeed(1, 1), note=lambda *_: None)
    core = DecodeCore(layers, 16, 32, 4, 3, can_run_ahead=True)
    step = DecodeStep(core, DecodeRunner(decoder, decoder, run_repairs, graphs), meter, StepTimer())
    jobs, by_step = [job_with(features, index) for index in range(streams)], []
    with Waits():
        step(jobs)  # which moves recurrent states into their slots
    for _ in range(STEPS):
        events.clear()
        with Waits() as waits, Launches(events):
            step(jobs)
        assert waits.calls == []
        by_step.append([*events])
        if "draft" in features:
            break  # since later drafts depend on how long steps take
    return by_step


@pytest.mark.parametrize("names", LAUNCHES)
def test_a_step_is_a_graph_a_fixed_number_of_launches_and_one_wait(monkeypatch, names):
    features = set(names.split())
    small = events_by_step(monkeypatch, features, streams=2, layers=2)
    large = events_by_step(monkeypatch, features, streams=4, layers=3)
    most = [max(events.count("launch") for events in steps) for steps in (small, large)]
    assert max(most) <= LAUNCHES[names]
    assert most[0] == most[1] or "prompt" in features  # whose requests start at different steps
    for events in (*small, *large):
        assert [event for event in events if event != "launch"] in (
            ["graph", "fence"],
            ["graph", "graph", "fence"] if "repair" in features else None,
        )
        # Steps run ahead: the next is launched after this one's sampling, and before the wait.
        assert (events.index("graph") > 2) == ("draft" not in features)
    assert any(events.count("graph") == 2 for events in small) == ("repair" in features)
