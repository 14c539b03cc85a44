"""The engine on meta tensors, which stand in for a GPU's: nothing strays, and nothing waits."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from functools import partial

from shoal.kernels.interface import SequenceSlice
from shoal.loadtest.bench.gpu.models import TINY, random_engine, random_fill
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs, GraphLimits, Repairs
from shoal.services.engine.hardware.streams import CopyStream, GraphRecorder
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.spec import ExpertSpec, RecurrenceSpec
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.keys import chain
from shoal.services.kv_cache.store import PageStore
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.seams import seams_at
from shoal.services.workers.prefill.caching import PromptCache
from shoal.services.workers.prefill.job import PrefillJob
from support.meta import META, Waits, meta_device

DRAW = SamplingParams(0.7, 0.9, seed=1)
EXPERTS = ExpertSpec(frozenset({0, 3}), count=4, chosen=2, intermediate=32, normalised=True)
EVERY_FEATURE = {"head_norms": True, "window": 150, "experts": EXPERTS}


@pytest.fixture(params=[{}, EVERY_FEATURE], ids=["llama", "every feature"])
def engine(monkeypatch, request):
    device = meta_device(monkeypatch, [])
    return random_engine(replace(TINY, layers=4, **request.param), 40, device)


def test_each_way_of_waiting_is_noticed():
    x = torch.empty(3, device=META)
    with Waits() as waits:
        torch.tensor([1], device=META), torch.ones(1).to(META), x[[0]], x.to("cpu"), x.tolist()
    assert waits.calls == ["tensor", "to", "__getitem__", "to", "tolist"]


def test_a_mixed_step_waits_only_for_its_tokens(engine):
    feeds = [
        SequenceChunk([1] * 20, 0, [0, 1]),
        SequenceChunk([2], 3, [2], DRAW),
        SequenceChunk([3, 4], 0, [3], SamplingParams()),
    ]
    with Waits() as waits:
        assert len(engine[1].step(feeds)) == 2
    assert waits.calls == ["tolist"]


@pytest.mark.parametrize("recurrence", [None, RecurrenceSpec(frozenset({0}), 1, 2, 16, 16, 4)])
def test_what_graphs_record_never_waits(monkeypatch, recurrence):
    spec = replace(TINY, experts=EXPERTS, recurrence=recurrence)
    model = random_engine(spec, 4, meta_device(monkeypatch, []))[1].model
    monkeypatch.setattr(GraphRecorder, "record", lambda recorder, work: work)
    repairs = None if recurrence else Repairs(model, [1], partial(seams_at, model))
    graphs = DecodeGraphs(model, GraphLimits(3, 64, 0), repairs)
    with Waits() as waits:
        graphs.forward([SequenceChunk([7], 0, [0], DRAW)], {})
        if repairs:
            graphs.forward([SequenceChunk([7] * 20, 0, [0, 1], DRAW, is_checked=True)], {})
            graphs.repair(1, [SequenceSlice([2, 9], [0])])
    assert waits.calls == []


@pytest.mark.parametrize("precision", ["full", "int8", "fp8"])
def test_a_prefill_waits_only_to_choose_the_rows_to_repair(engine, precision):
    loader, cache = engine[0], engine[1].model.cache
    recipe, tokens = Recipe(2, precision, repair_share=0.1), list(range(200))
    prefiller = load_prefiller(loader, cache, [recipe], {("fused", 2): random_fill(loader, 2)})
    cached = PromptCache(prefiller, cache, PageStore(2**20, cache.page_bytes, META, KeyCatalog()))
    first, second = (
        PrefillJob(Prompt(tokens, blocks, recipe), chain(b"", tokens, 16), Owner("", None), None, 0)
        for blocks in (range(13), range(13, 26))
    )
    with Waits() as waits, torch.inference_mode():
        assert prefiller.run(first.prompt, 64).repaired
        cached.keep(first, len(tokens))
        cached.restore(second, range(128), range(0))
        prefiller.deepen(second.prompt, 32)
    assert waits.calls == ["tolist"]


def test_a_copy_has_its_own_stream_and_has_ended_even_when_it_fails(monkeypatch):
    happened = []
    event = SimpleNamespace(synchronize=lambda: happened.append("waited"))
    own = SimpleNamespace(record_event=lambda: event)

    @contextmanager
    def on(stream):
        happened.append(stream)
        yield

    monkeypatch.setattr(torch.cuda, "Stream", lambda place: own)
    monkeypatch.setattr(torch.cuda, "stream", on)
    with pytest.raises(ZeroDivisionError), CopyStream(torch.device("cuda")).copying():
        happened.append(1 / len(happened[1:]))
    assert happened == [own, "waited"]
