"""The engine on meta tensors, which stand in for a GPU's: nothing strays, and nothing waits."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from shoal.kernels.triton.backend import cuda_kernels
from shoal.kernels.triton.noise import draw_noise
from shoal.loadtest.bench.gpu.models import TINY, random_engine, random_fill
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs, DecodeInput, Sampled
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.spec import ExpertSpec
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.keys import chain
from shoal.services.kv_cache.store import PageStore
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.prefill.caching import PromptCache
from shoal.services.workers.prefill.job import PrefillJob

META = torch.device("meta")
DRAW = SamplingParams(0.7, 0.9, seed=1)
EXPERTS = ExpertSpec(frozenset({0, 3}), count=4, chosen=2, intermediate=32, normalised=True)
EVERY_FEATURE = {"head_norms": True, "window": 150, "experts": EXPERTS}


class Waits(TorchFunctionMode):
    """Notes each call that would wait for a GPU. Reading any other value raises by itself."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = named or {}, function.__name__
        tensors = [x for x in tree_leaves((arguments, named)) if isinstance(x, torch.Tensor)]
        on_device = any(x.is_meta for x in tensors)
        if on_device and name == "tolist":
            self.calls.append(name)
            return list(range(len(tensors[0])))
        if on_device and name == "to" and str(arguments[1]) == "cpu":
            self.calls += [] if named.get("non_blocking") else [name]
            return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
        result = function(*arguments, **named)
        if on_device and name in ("__getitem__", "__setitem__"):
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            self.calls += [name] * any(isinstance(part, list | range) for part in index)
        from_host = name == "tensor" or any(x.is_cpu and x.dim() for x in tensors)
        if from_host and (on_device or getattr(result, "is_meta", False)):
            assert name in ("tensor", "to", "copy_"), f"{name} mixes the host with the device"
            self.calls += [] if named.get("non_blocking") else [name]
        return result


@pytest.fixture(params=[{}, EVERY_FEATURE], ids=["llama", "every feature"])
def engine(monkeypatch, request):
    def launch(kernel, *arguments, grid, warmup, **named):
        assert all(x.is_meta for x in arguments if isinstance(x, torch.Tensor)), kernel

    monkeypatch.setattr(type(draw_noise), "run", launch)
    monkeypatch.setattr(
        torch, "Generator", lambda place: SimpleNamespace(manual_seed=lambda _: None)
    )
    device = Device(META, torch.bfloat16, cuda_kernels(90))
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


def test_recorded_steps_never_wait(engine):
    graphs = DecodeGraphs(engine[1], 3, 64)
    with Waits() as waits:
        graphs.launch([DecodeInput(7, 20, [0, 1], DRAW), DecodeInput(8, 3, [2], SamplingParams())])
        assert len(graphs.launch([DecodeInput(Sampled(1), 4, [2], SamplingParams())]).wait()) == 1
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
