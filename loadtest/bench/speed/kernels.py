"""Each CPU kernel, in a model's shapes, against what the processor can compute and read."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from shoal.kernels.cpu.library import Library
from shoal.kernels.cpu.memory import huge_empty
from shoal.kernels.cpu.torch_attention import TorchAttention
from shoal.kernels.cpu.tuning import NATIVE, linears
from shoal.kernels.interface import (
    STRETCH,
    MakeLinear,
    Norm,
    PlanAttention,
    Projection,
    SequenceSlice,
)
from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.services.engine.hardware.cpu import cpu_tuning, native_kernels
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.layers.rope import frequencies
from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import ShoalError

_CHUNK_ROWS, _STREAMS, _BLOCK_SIZE = 512, 16, 16
_UNCACHED_BYTES = 256 * 2**20  # more than a processor's caches hold
_TRIAL_S = 0.2
_PRODUCTS = "plain product, by the best library", "norm, product and gate"


@dataclass(frozen=True)
class _Trial:
    calls: Sequence[Callable[[], object]]
    amount: float  # of operations or of bytes, in all the calls
    unit: str

    def rate(self) -> float:
        """In billions a second."""
        times_s: list[float] = []
        while sum(times_s) < _TRIAL_S:
            started_s = time.perf_counter()
            for call in self.calls:
                call()
            times_s.append(time.perf_counter() - started_s)
        return self.amount / statistics.median(times_s) / 1e9


def kernels(rig: BenchContext) -> Figures:
    """On `threads` threads, or else every core."""
    library = native_kernels().library
    device = open_device(rig.settings.device, rig.settings.dtype)
    if library is None or device.place.type != "cpu":
        raise ShoalError(
            "kernels: this part measures Shoal's own CPU kernels, which are not in use"
        )
    threads = rig.settings.threads or len(os.sched_getaffinity(0))
    library.calls.use_threads(threads, 0)
    torch.set_num_threads(threads)

    rates = cpu_tuning().gflops[device.dtype_name]
    best_library = linears(None)[max(rates.keys() - {NATIVE}, key=lambda name: rates[name])]
    spec, dtype, own = rig.checkpoint.spec, device.dtype, device.kernels
    product, attention = partial(_product, spec, dtype), partial(_attention, spec, dtype)
    last_chunk = range(max(rig.tokens - _CHUNK_ROWS, 0), rig.tokens)
    chosen = [row for row in range(rig.tokens) if row % 80 < 8]
    limits = _limits(library, dtype)
    trials = {
        _PRODUCTS[0]: product(best_library, _CHUNK_ROWS, fused=False),
        _PRODUCTS[1]: product(own.linear, _CHUNK_ROWS),
        "the same in int8": product(own.int8_linear, _CHUNK_ROWS, unit="int8 GOP/s"),
        f"the same for {_STREAMS} rows": product(own.linear, _STREAMS),
        "the same for 1 row": product(own.linear, 1, unit="GB/s"),
        "prefill attention": attention(own.plan_attention, [last_chunk]),
        "torch's prefill attention": attention(TorchAttention, [last_chunk]),
        "attention of a tenth of the rows": attention(own.plan_attention, [chosen]),
        "attention to a quarter of the keys": attention(own.plan_attention, [last_chunk], 0.25),
        "decode attention, 1 stream": attention(own.plan_attention, [[rig.tokens - 1]]),
        f"decode attention, {_STREAMS} streams": attention(own.plan_attention, [[1023]] * _STREAMS),
    }
    rounds = []
    with rig.stage("Kernels", rig.rounds) as advance:
        for _ in range(rig.rounds):
            rounds.append({name: trial.rate() for name, trial in (limits | trials).items()})
            advance(1)

    def against(name: str, *others: str) -> RatioSpread:
        return RatioSpread.of([own[name] / max(own[other] for other in others) for own in rounds])

    rows = {
        name: {
            "rate": statistics.median(measured[name] for measured in rounds),
            "unit": trial.unit,
            "of the peak": against(name, f"peak {trial.unit}"),
            "of the faster product": against(name, *_PRODUCTS) if trial.unit == "GFLOP/s" else "",
        }
        for name, trial in (limits | trials).items()
    }
    title = f"Kernels for {library.level} in {device.dtype_name}, on {threads} thread(s)"
    return Figures(f"{title}, at {rig.tokens} tokens", rows)


def _limits(library: Library, dtype: torch.dtype) -> dict[str, _Trial]:
    memory = huge_empty([_UNCACHED_BYTES], torch.uint8).fill_(1)
    calls = library.calls
    reading = [lambda: calls.only_reading(memory.data_ptr(), _UNCACHED_BYTES // 2**20)]
    limits = {"peak GB/s": _Trial(reading, _UNCACHED_BYTES, "GB/s")}
    for unit, in_word in (("GFLOP/s", library.numbers_in_word(dtype)), ("int8 GOP/s", 4)):
        arithmetic = partial(calls.only_arithmetic, in_word)
        limits[f"peak {unit}"] = _Trial([arithmetic], arithmetic(), unit)
    return limits


def _product(
    spec: ModelSpec,
    dtype: torch.dtype,
    make: MakeLinear,
    rows: int,
    unit: str = "GFLOP/s",
    fused: bool = True,
) -> _Trial:
    """A layer's largest. A few rows go through so many copies that the weights are never cached."""
    weight = torch.randn(2 * spec.intermediate, spec.hidden).to(dtype)
    projection = Projection(weight, None, Norm(None, spec.norm_eps) if fused else None, fused)
    copies = 1 if rows == _CHUNK_ROWS else -(-_UNCACHED_BYTES // weight.nbytes)
    x = torch.randn(rows, spec.hidden).to(dtype)
    amount = weight.nbytes if unit == "GB/s" else 2 * rows * weight.numel()
    return _Trial([partial(make(projection), x) for _ in range(copies)], copies * amount, unit)


def _attention(
    spec: ModelSpec,
    dtype: torch.dtype,
    plan: PlanAttention,
    sequences: Sequence[Sequence[int]],
    density: float | None = None,
) -> _Trial:
    """Counts only the pairs of a query and a key that the result depends on."""
    blocks, single = sequences[0][-1] // _BLOCK_SIZE + 1, len(sequences[0]) == 1
    batch = [
        SequenceSlice(own, range(i * blocks, (i + 1) * blocks)) for i, own in enumerate(sequences)
    ]
    pages = torch.randn(len(batch) * blocks, _BLOCK_SIZE, 2, spec.kv_heads, spec.head_dim).to(dtype)
    copies = -(-_UNCACHED_BYTES // pages.nbytes) if single else 1
    layers = huge_empty([copies, *pages.shape], dtype).copy_(pages)
    positions = torch.tensor([position for own in sequences for position in own])
    queries = torch.randn(len(positions), spec.heads, spec.head_dim).to(dtype)
    kept, pairs = None, float((positions + 1).sum())
    if density is not None:
        own, row_stretches = (positions // STRETCH).unique(return_inverse=True)
        earlier = torch.arange(int(own[-1]) + 1) < own[:, None]
        kept = earlier & (torch.rand(spec.heads, *earlier.shape) < density)
        pairs = float(STRETCH * kept[:, row_stretches].sum() / spec.heads)
        pairs += float((positions % STRETCH + 1).sum())
    attention = plan(batch, _BLOCK_SIZE, frequencies(spec))
    calls = [partial(attention.attend, queries, layer, None, kept) for layer in layers]
    if single:
        return _Trial(calls, copies * pairs * spec.kv_width * dtype.itemsize, "GB/s")
    return _Trial(calls, 4 * pairs * spec.heads * spec.head_dim, "GFLOP/s")
