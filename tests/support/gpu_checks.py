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
from shoal.kernels.reference.fp8 import FP8, FP8_LIMIT, simulated_fp8_linear
from shoal.kernels.reference.matmul import EachGroup, Stepwise, TorchInt8Matmul, TorchLinear
from shoal.loadtest.bench.gpu.models import TINY, random_engine
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs, GraphLimits, Repairs
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.engine.sampling.sampler import SamplingParams, sample_batch
from shoal.services.recipes.checking import Repair
from shoal.services.recipes.seams import run_repairs, seams_at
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


def check_fp8_cache(device):
    if device.kernels.fp8_linear is None:
        return
    backend = device.kernels.plan_attention, device.place
    scene = attention.Scene(backend, [[300], range(70, 140), [0]], heads=(4, 2), dtype=device.dtype)
    small, twin_small = scene.pages.to(FP8), scene.pages.to(FP8)
    scene.kv[-1, 1, 0, 0] = -3 * FP8_LIMIT
    scene.kernel.write(scene.kv, small)
    scene.twin.write(scene.kv, twin_small)
    assert small.float().nan_to_num().min() == -FP8_LIMIT
    one_step = {"rtol": 1 / 8, "atol": 2**-9, "equal_nan": True}  # keys are rounded once or twice
    torch.testing.assert_close(small.float(), twin_small.float(), **one_step)
    expected = scene.twin.attend(scene.queries, small.to(device.dtype))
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


def check_grouped(device, counts, gated, kind="linear"):
    if (make := getattr(device.kernels, kind)) is None:
        return
    torch.manual_seed(0)
    weights = torch.randn(len(counts), 72, 88, dtype=device.dtype) / 9
    x, edges = (
        torch.randn(sum(counts), 88, dtype=device.dtype),
        torch.tensor([0, *counts]).cumsum(0),
    )
    expected = EachGroup([TWINS[kind](Projection(one, gated=gated)) for one in weights])(x, edges)
    projections = [Projection(one, gated=gated) for one in weights.to(device.place)]
    actual = device.kernels.grouped(make)(projections)(x.to(device.place), edges.to(device.place))
    errors = (actual.cpu() - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    is_exact = kind == "linear" and device.dtype == torch.float32
    assert errors.max() < (1e-5 if is_exact else 2 * _FROM_TWIN[device.dtype]), errors.max()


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


@torch.inference_mode()
def check_graphs(device):
    """Prompts, drafts, checks, a repair and rows that follow others, against plain steps."""
    plain, recorded = (random_engine(TINY, 12, device)[1] for _ in range(2))
    seams = torch.randn_like(plain.model.cache.spare)
    for decoder in (plain, recorded):
        decoder.model.cache.layers.fill_(torch.nan)
        decoder.model.cache.spare.copy_(seams)
    model, draw = recorded.model, SamplingParams()
    graphs = DecodeGraphs(
        model, GraphLimits(3, 32, 0), Repairs(model, [1], partial(seams_at, model))
    )
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, equal_nan=True)

    def step(chunks, follows):
        expected = plain.forward(chunks)
        hiding = [replace(c, tokens=[0]) if i in follows else c for i, c in enumerate(chunks)]
        with never_waiting(device):
            hidden, key_weights = graphs.forward(hiding, follows)
            graphs.keep_sampled((logits := recorded.head(hidden)).argmax(1))
        close((logits, key_weights), (expected.logits, expected.key_weights))
        return logits.argmax(1).tolist()

    first, second, third = [0, 5], [7, 2], [11]
    tokens = step(
        [
            SequenceChunk([1, 2] * 9, 0, first, draw, sampled_rows=2, is_checked=True),
            SequenceChunk([3, 4, 5], 0, second),
            SequenceChunk([6], 0, third, draw),
        ],
        {},
    )
    run_repairs(plain.model, [Repair(1, [2, 3, 17], first)])
    graphs.repair(1, [SequenceSlice([2, 3, 17], first)])
    # The rows that pad this batch were in use in the last.
    step(
        [
            SequenceChunk(tokens[2:], 1, third, draw),
            SequenceChunk(tokens[1:2], 18, first, draw, is_checked=True),
            SequenceChunk([8, 9, 10], 3, second, draw, sampled_rows=3),
        ],
        {0: 2, 1: 1},
    )
    close(model.cache.layers, plain.model.cache.layers)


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
    "an fp8 cache": check_fp8_cache,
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
    **{
        f"groups in {kind}": partial(check_grouped, counts=[3, 0, 18], gated=True, kind=kind)
        for kind in ("int8_linear", "fp8_linear")
    },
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
