"""Each GPU kernel against its plain twin, and recorded steps against plain ones.

A check takes a `Device`. This file needs no pytest, so that `scripts/check-gpu` can run it too.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from shoal.kernels.int8 import Int8Linear
from shoal.kernels.interface import Norm, Projection, SequenceSlice
from shoal.kernels.reference import noise
from shoal.kernels.reference.fp8 import simulated_fp8_linear
from shoal.kernels.reference.matmul import EachGroup, Stepwise, TorchInt8Matmul, TorchLinear
from shoal.kernels.reference.pages import Int8Pages
from shoal.loadtest.bench.gpu.models import TINY, random_engine
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs, DecodeInput, Sampled
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.engine.sampling.sampler import SamplingParams, sample_batch
from support import attention, packed

exactly = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
TWINS = {
    "linear": partial(Stepwise, product=TorchLinear),
    "int8_linear": partial(
        Stepwise, product=partial(Int8Linear, product=TorchInt8Matmul, weight_limit=127)
    ),
    "fp8_linear": simulated_fp8_linear,
}
# As a share of the result. Rounding to int8 itself costs 0.01 or more, and to fp8 0.04.
_FROM_TWIN = {torch.float32: 2e-3, torch.float16: 8e-3, torch.bfloat16: 2.5e-2}


def check_attention(device, case, **changes):
    dtype = getattr(case, "keywords", {}).get("dtype", device.dtype)
    case((device.kernels.plan_attention, device.place), dtype=dtype, **changes)


def check_int8_cache(device):
    backend = device.kernels.plan_attention, device.place
    scene = attention.Scene(backend, [[600], range(70, 140), [0]], heads=(4, 2), dtype=device.dtype)
    small = Int8Pages.of(scene.pages)
    scene.kernel.write(scene.kv, small)
    scene.twin.write(scene.kv, scene.pages)
    written = scene.pages.isfinite()
    exactly(small.widened().isfinite(), written)
    slack = 127 * torch.finfo(device.dtype).eps + 0.501  # in steps
    assert ((small.widened() - scene.pages).abs() / small.scales[..., None])[written].max() < slack
    assert (small.numbers.abs().amax(-1) == 127)[written[..., 0]].all()
    expected = scene.twin.attend(scene.queries, small.widened())
    scene.assert_close(scene.kernel.attend(scene.queries, small), expected)


def check_projection(device, kind, rows, inputs, outputs, *, norm, bias, gated, residual):
    make = getattr(device.kernels, kind)
    if make is None:
        return
    torch.manual_seed(0)
    randn = partial(torch.randn, dtype=device.dtype)
    norm_weight = 1 + randn(inputs) / 4 if norm == "weighted" else None
    weight, offsets = randn(outputs, inputs) * inputs**-0.5, randn(outputs) / 4 if bias else None
    x, added = 3 * randn(rows, inputs), randn(rows, outputs // (1 + gated)) if residual else None
    x[rows // 2 :: 50] *= rows == 1  # rows of zeros must not divide by zero

    def run(make, place):
        def put(tensor):
            return None if tensor is None else tensor.to(place, copy=True)

        own_norm = norm and Norm(put(norm_weight), 1e-5)
        given = put(x), put(added)
        result = make(Projection(put(weight), put(offsets), own_norm, gated))(*given)
        exactly(given, (put(x), put(added)))
        assert result.dtype == device.dtype
        return result.float().cpu()

    actual, expected = run(make, device.place), run(TWINS[kind], "cpu")
    assert actual.shape == expected.shape
    most = _FROM_TWIN[device.dtype]
    if kind == "linear" and device.dtype == torch.float32:
        most = 1e-5
    assert (error := (actual - expected).norm() / expected.norm()) < most, error


def check_grouped(device, counts, gated):
    torch.manual_seed(0)
    randn = partial(torch.randn, dtype=device.dtype, device=device.place)
    projections = [Projection(randn(72, 88) / 9, gated=gated) for _ in counts]
    x, edges = randn(sum(counts), 88), torch.tensor([0, *counts], device=device.place).cumsum(0)
    expected = EachGroup([*map(TWINS["linear"], projections)])(x, edges)
    tolerance = attention.TOLERANCES[device.dtype]
    actual = device.kernels.grouped_linear(projections)(x, edges)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def check_packed_linear(device, kind):
    packed.check_packed(device.kernels.packed_linear, kind, 19, device.dtype, device.place)


def check_pages(device):
    cache = PagedCache(replace(TINY, layers=3, kv_heads=3, head_dim=48), 5, 16, device)
    before = cache.layers.normal_().clone()
    pages = cache.read([4, 1], range(1, 3))
    exactly(pages.view(device.dtype), before[1:, [4, 1]].transpose(0, 1).flatten(2))
    cache.write([0, 3], range(2), pages.cpu())
    before[:2, [0, 3]] = before[1:, [4, 1]]
    exactly(cache.layers, before)


def check_noise(device):
    keys = torch.tensor([0, 1, -1, 2**63 - 1, -(2**40) + 7])
    drawn = device.kernels.exponential_noise(keys.to(device.place), 1500).cpu()
    torch.testing.assert_close(drawn, noise.exponential_noise(keys, 1500))


def check_graphs(device):
    """Batches of changing size, each queued before the last is read, against plain steps."""
    decoders = [random_engine(TINY, 12, device)[1] for _ in range(2)]
    tables, prompts = [[0, 5], [7, 2], [3, 9], [11]], [[1] * 15, [2, 3] * 9, [4], [5, 6]]
    for decoder in decoders:
        decoder.model.cache.layers.fill_(torch.nan)
        decoder.step(
            [SequenceChunk(own, 0, table) for own, table in zip(prompts, tables, strict=True)]
        )
    plain, recorded = decoders
    graphs = DecodeGraphs(recorded, 5, 32)
    samplings = [
        SamplingParams(),
        SamplingParams(1.0, seed=1),
        SamplingParams(0.8, 0.7, 2),
        SamplingParams(),
    ]
    texts, last, downloads, expected = [[*own, 9] for own in prompts], [], [], []
    # The rows that pad the second batch held a live sequence in the first.
    for members in ([0, 1, 2, 3], [2, 1, 0], [3, 2]):
        feeds = [
            SequenceChunk(texts[m][-1:], len(texts[m]) - 1, tables[m], samplings[m])
            for m in members
        ]
        tokens = [Sampled(last.index(m)) if m in last else texts[m][-1] for m in members]
        batch = [
            DecodeInput(token, feed.start, feed.blocks, feed.sampling)
            for token, feed in zip(tokens, feeds, strict=True)
        ]
        with never_waiting(device):
            downloads.append(graphs.launch(batch))
        expected.append(plain.step(feeds))
        for member, token in zip(last := members, expected[-1], strict=True):
            texts[member].append(token)
    assert [download.wait() for download in downloads] == expected
    caches = [decoder.model.cache.layers for decoder in decoders]
    torch.testing.assert_close(*caches, rtol=1e-4, atol=1e-4, equal_nan=True)


@contextmanager
def never_waiting(device):
    """Raises if the host waits for a GPU."""
    if device.place.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_chunks_never_wait(device):
    _, decoder = random_engine(TINY, 8, device)
    model = decoder.model
    for guard in (nullcontext(), never_waiting(device)):
        with guard, torch.inference_mode():  # the first round warms up
            batch = model.plan([SequenceSlice(range(70), range(5)), SequenceSlice([0], [7])])
            logits = decoder.head(model.run(model.embed([1] * 71), batch, range(TINY.layers)))
            sample_batch(
                logits[:1], [(SamplingParams(1.0, 0.5), 1)], device.kernels.exponential_noise
            )


def check_copies_pass_a_running_step(device):
    stream, pool = CopyStream(device.place), torch.zeros(2**20, device=device.place)
    ones = torch.ones(len(pool)).pin_memory()
    device.synchronize()
    torch.cuda._sleep(2 * 10**9)  # cycles
    with stream.copying():
        pool.copy_(ones, non_blocking=True)
    ones.zero_()
    assert not torch.cuda.current_stream().query()
    assert pool.sum() == len(pool)


_UP = {"norm": "weighted", "bias": False, "gated": True, "residual": False}
_DOWN = {"norm": None, "bias": False, "gated": False, "residual": True}
_FILL = {"norm": "plain", "bias": True, "gated": False, "residual": False}
_EVERYTHING = {"norm": "weighted", "bias": True, "gated": True, "residual": True}
_PROJECTIONS = {
    "norm and gate": partial(check_projection, rows=5, inputs=256, outputs=288, **_UP),
    "residual": partial(check_projection, rows=131, inputs=64, outputs=16, **_DOWN),
    "one row with a bias": partial(check_projection, rows=1, inputs=1088, outputs=48, **_FILL),
    "odd widths": partial(check_projection, rows=3, inputs=72, outputs=20, **_EVERYTHING),
}
_WIDE = {"heads": (8, 2), "dim": 128}
_LONG = [[20000], range(17000, 17100), [5]]
ATTENTION = {name: partial(check_attention, case=case) for name, case in attention.CASES.items()}
OTHERS = {
    "an 8-bit cache": check_int8_cache,
    **{
        f"{kind}: {name}": partial(check, kind=kind)
        for name, check in _PROJECTIONS.items()
        for kind in TWINS
    },
    "groups of few rows": partial(check_grouped, counts=[0, 17, 1, 0, 16, 0], gated=True),
    "groups of many rows": partial(check_grouped, counts=[65, 0, 64, 1], gated=False),
    **{f"packed {kind}": partial(check_packed_linear, kind=kind) for kind in packed.KINDS},
    "packed experts of few rows": partial(packed.check_packed_experts, counts=[0, 17, 1, 0, 16, 0]),
    "packed experts of many rows": partial(packed.check_packed_experts, counts=[65, 0, 1]),
    "gather and scatter": check_pages,
    "sampling noise": check_noise,
    "graphs": lambda device: check_graphs(replace(device, dtype=torch.float32)),
}
ONLY_ON_A_GPU = {
    "long sequences": partial(check_attention, case=attention.check, positions=_LONG, **_WIDE),
    "long and sparse": partial(
        check_attention, case=attention.check, positions=_LONG, density=0.25, **_WIDE
    ),
    **{
        f"{kind}: many tiles": partial(
            check_projection, kind=kind, rows=1300, inputs=4096, outputs=1024, **_UP
        )
        for kind in TWINS
    },
    "a chunk never waits for the GPU": check_chunks_never_wait,
    "copies pass a running step": check_copies_pass_a_running_step,
}
