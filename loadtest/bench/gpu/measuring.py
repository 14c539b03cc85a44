"""Defines the sizes of the GPU benchmarks, times work, and measures the device's peak rates."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.gpu.models import LLAMA_8B, TINY
from shoal.loadtest.bench.gpu.results import Figure, Finding
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.streams import GraphRecorder
from shoal.services.engine.spec import ModelSpec


@dataclass(frozen=True)
class GpuSizes:
    """Gives the model, the batch shapes and the repeats of one run of the GPU benchmarks."""

    spec: ModelSpec
    prompt_tokens: int
    chunk_tokens: int
    kernel_rows: int
    split: int
    tail: int
    decodes: tuple[tuple[int, int], ...]  # streams, and the context of each
    streams: int  # in the service's full batch
    stream_tokens: int  # in one stream's prompt; those of a full batch have half as many
    answer_tokens: int
    square: int  # the side of the matrices that find the peaks
    rounds: int
    repeats: int  # of a kernel or a decode step, in a round
    warm_ups: int


FULL = GpuSizes(
    LLAMA_8B, prompt_tokens=32768, chunk_tokens=8192, kernel_rows=4096, split=16, tail=128,
    decodes=((1, 32768), (1, 2048), (32, 2048)), streams=64, stream_tokens=2048,
    answer_tokens=640, square=8192, rounds=5, repeats=20, warm_ups=1,
)  # fmt: skip
SMALLEST = GpuSizes(
    TINY, prompt_tokens=80, chunk_tokens=64, kernel_rows=2, split=1, tail=2,
    decodes=((2, 32),), streams=2, stream_tokens=64, answer_tokens=200,
    square=64, rounds=1, repeats=1, warm_ups=0,
)  # fmt: skip


@dataclass(frozen=True)
class GpuResult:
    """Holds one benchmark's timing, with the work that it did."""

    name: str
    timing: RatioSpread  # in seconds
    work: float  # operations or bytes
    limit: str  # a key of the peaks
    note: str = ""

    def figure(self, peaks: Mapping[str, float]) -> Figure:
        """Returns the time, with the rate as a share of the peak that limits it."""
        rate = self.work / self.timing.median
        share = f"{rate / peaks[self.limit]:.0%} of {self.limit} peak"
        speed = f"{rate / 1e12:.2f} {_unit(self.limit)}, {share}"
        spread = f"spread {(self.timing.high - self.timing.low) / self.timing.median:.0%}"
        notes = filter(None, [spread, speed if self.work else "", self.note])
        return Figure(self.name, self.timing.median * 1e3, "ms", "; ".join(notes))


def against_peaks(
    benchmark: Callable[[Device, GpuSizes], Iterator[GpuResult | str]],
    device: Device,
    sizes: GpuSizes,
) -> Iterator[Finding]:
    """Yields the device's peak rates, and then the benchmark's timings and notes."""
    peaks = _measure_peaks(device, sizes)
    for name, rate in peaks.items():
        yield Figure(f"{name} peak", rate / 1e12, _unit(name))
    for result in benchmark(device, sizes):
        yield result if isinstance(result, str) else result.figure(peaks)


def _unit(limit: str) -> str:
    return "TB/s" if limit == "memory" else "TOP/s"


def timed(
    work: Callable[[], object], device: Device, sizes: GpuSizes, repeats: int = 1
) -> RatioSpread:
    """Returns the seconds for one repeat, where each call of `work` does `repeats` of them."""
    times_s = []
    for _ in range(sizes.warm_ups + sizes.rounds):
        device.synchronize()
        started_s = time.perf_counter()
        work()
        device.synchronize()
        times_s.append((time.perf_counter() - started_s) / repeats)
    return RatioSpread.of(times_s[sizes.warm_ups :])


def timed_kernel(kernel: Callable[[], object], device: Device, sizes: GpuSizes) -> RatioSpread:
    """Times a kernel from a CUDA graph, so that the host's launches do not count."""

    def repeated() -> None:
        for _ in range(sizes.repeats):
            kernel()

    return timed(GraphRecorder(device.place).record(repeated), device, sizes, sizes.repeats)


def _measure_peaks(device: Device, sizes: GpuSizes) -> dict[str, float]:
    """Returns the operations or bytes a second of torch's best cases. Datasheets claim more."""
    side = sizes.square
    x = torch.randn(side, side, dtype=device.dtype, device=device.place)
    int8, fp8 = (32 * x).clamp(-127, 127).to(torch.int8), x.to(torch.float8_e4m3fn)
    matmuls = {"full": partial(torch.mm, x, x.T), "int8": partial(torch._int_mm, int8, int8.T)}
    if device.kernels.fp8_linear is not None:
        scale = torch.ones((), device=device.place)
        matmuls["fp8"] = partial(
            torch._scaled_mm,
            fp8,
            fp8.T,
            scale,
            scale,
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )
    peaks = {
        name: 2 * side**3 / timed_kernel(matmul, device, sizes).median
        for name, matmul in matmuls.items()
    }
    source, target = torch.zeros(2, 4 * side, side, device=device.place)
    read_s = timed_kernel(source.sum, device, sizes).median
    copy_s = timed_kernel(partial(target.copy_, source), device, sizes).median
    return peaks | {"memory": source.nbytes / min(read_s, copy_s / 2)}
