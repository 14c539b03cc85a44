"""Times each CPU kernel, in a model's shapes, against the processor's peak rates."""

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
    SPARSE_BLOCK,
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
_MATMULS = "plain product, by the best library", "norm, product and gate"


@dataclass(frozen=True)
class _Trial:
    calls: Sequence[Callable[[], object]]
    amount: float  # of operations or of bytes, in all the calls
    unit: str

    def rate(self) -> float:
        """Returns billions of operations or bytes a second."""
        times_s: list[float] = []
        while sum(times_s) < _TRIAL_S:
            started_s = time.perf_counter()
            for call in self.calls:
                call()
            times_s.append(time.perf_counter() - started_s)
        return self.amount / statistics.median(times_s) / 1e9


def kernels(bench: BenchContext) -> Figures:
    """Runs on the `threads` of the settings, or else on every core."""
    library = native_kernels().library
    device = open_device(bench.settings.device, bench.settings.dtype)
    if library is None or device.place.type != "cpu":
        raise ShoalError(
            "kernels: this part measures Shoal's own CPU kernels, which are not in use"
        )
    threads = bench.settings.threads or len(os.sched_getaffinity(0))
    library.calls.use_threads(threads, 0)
    torch.set_num_threads(threads)

    rates = cpu_tuning().gflops[device.dtype_name]
    best_library = linears(None)[max(rates.keys() - {NATIVE}, key=lambda name: rates[name])]
    spec, dtype, backend = bench.checkpoint.spec, device.dtype, device.kernels
    matmul, attention = partial(_matmul, spec, dtype), partial(_attention, spec, dtype)
    last_chunk = range(max(bench.tokens - _CHUNK_ROWS, 0), bench.tokens)
    chosen = [row for row in range(bench.tokens) if row % 80 < 8]
    limits = _limits(library, dtype)
    trials = {
        _MATMULS[0]: matmul(best_library, _CHUNK_ROWS, fused=False),
        _MATMULS[1]: matmul(backend.linear, _CHUNK_ROWS),
        "the same in int8": matmul(backend.int8_linear, _CHUNK_ROWS, unit="int8 GOP/s"),
        f"the same for {_STREAMS} rows": matmul(backend.linear, _STREAMS),
        "the same for 1 row": matmul(backend.linear, 1, unit="GB/s"),
        "prefill attention": attention(backend.plan_attention, [last_chunk]),
        "torch's prefill attention": attention(TorchAttention, [last_chunk]),
        "attention of a tenth of the rows": attention(backend.plan_attention, [chosen]),
        "attention to a quarter of the keys": attention(backend.plan_attention, [last_chunk], 0.25),
        "decode attention, 1 stream": attention(backend.plan_attention, [[bench.tokens - 1]]),
        f"decode attention, {_STREAMS} streams": attention(
            backend.plan_attention, [[1023]] * _STREAMS
        ),
    }
    rounds = []
    with bench.stage("Kernels", bench.rounds) as advance:
        for _ in range(bench.rounds):
            rounds.append({name: trial.rate() for name, trial in (limits | trials).items()})
            advance(1)

    def against(name: str, *others: str) -> RatioSpread:
        return RatioSpread.of(
            [measured[name] / max(measured[other] for other in others) for measured in rounds]
        )

    rows = {
        name: {
            "rate": statistics.median(measured[name] for measured in rounds),
            "unit": trial.unit,
            "of the peak": against(name, f"peak {trial.unit}"),
            "of the faster product": against(name, *_MATMULS) if trial.unit == "GFLOP/s" else "",
        }
        for name, trial in (limits | trials).items()
    }
    title = f"Kernels for {library.level} in {device.dtype_name}, on {threads} thread(s)"
    return Figures(f"{title}, at {bench.tokens} tokens", rows)


def _limits(library: Library, dtype: torch.dtype) -> dict[str, _Trial]:
    """Returns trials of the processor's peak bandwidth and arithmetic."""
    memory = huge_empty([_UNCACHED_BYTES], torch.uint8).fill_(1)
    calls = library.calls
    reading = [lambda: calls.only_reading(memory.data_ptr(), _UNCACHED_BYTES // 2**20)]
    limits = {"peak GB/s": _Trial(reading, _UNCACHED_BYTES, "GB/s")}
    for unit, in_word in (("GFLOP/s", library.numbers_in_word(dtype)), ("int8 GOP/s", 4)):
        arithmetic = partial(calls.only_arithmetic, in_word)
        limits[f"peak {unit}"] = _Trial([arithmetic], arithmetic(), unit)
    return limits


def _matmul(
    spec: ModelSpec,
    dtype: torch.dtype,
    make: MakeLinear,
    rows: int,
    unit: str = "GFLOP/s",
    fused: bool = True,
) -> _Trial:
    """Returns a trial of a layer's largest matmul.

    A few rows go through so many copies that the weights are never cached.
    """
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
    """Returns a trial of attention, counting only the query-key pairs that the result needs."""
    blocks, single = sequences[0][-1] // _BLOCK_SIZE + 1, len(sequences[0]) == 1
    batch = [
        SequenceSlice(sequence, range(i * blocks, (i + 1) * blocks))
        for i, sequence in enumerate(sequences)
    ]
    pages = torch.randn(len(batch) * blocks, _BLOCK_SIZE, 2, spec.kv_heads, spec.head_dim).to(dtype)
    copies = -(-_UNCACHED_BYTES // pages.nbytes) if single else 1
    layers = huge_empty([copies, *pages.shape], dtype).copy_(pages)
    positions = torch.tensor([position for sequence in sequences for position in sequence])
    queries = torch.randn(len(positions), spec.heads, spec.head_dim).to(dtype)
    kept, pairs = None, float((positions + 1).sum())
    if density is not None:
        query_blocks, row_blocks = (positions // SPARSE_BLOCK).unique(return_inverse=True)
        earlier = torch.arange(int(query_blocks[-1]) + 1) < query_blocks[:, None]
        kept = earlier & (torch.rand(spec.heads, *earlier.shape) < density)
        pairs = float(SPARSE_BLOCK * kept[:, row_blocks].sum() / spec.heads)
        pairs += float((positions % SPARSE_BLOCK + 1).sum())
    attention = plan(batch, _BLOCK_SIZE, frequencies(spec))
    calls = [partial(attention.attend, queries, layer, None, kept) for layer in layers]
    if single:
        return _Trial(calls, copies * pairs * spec.kv_width * dtype.itemsize, "GB/s")
    return _Trial(calls, 4 * pairs * spec.heads * spec.head_dim, "GFLOP/s")
