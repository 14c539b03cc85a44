"""Finds this processor's fastest matmuls, whose speeds differ a hundredfold between CPUs."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from shoal.kernels.cpu.attention import plan_attention
from shoal.kernels.cpu.library import Library
from shoal.kernels.cpu.matmul import NativeLinear, packed_linear
from shoal.kernels.cpu.onednn import OnednnInt8Matmul, OnednnLinear
from shoal.kernels.cpu.replay import ReplayedStep
from shoal.kernels.cpu.torch_attention import TorchAttention
from shoal.kernels.int8 import Int8Linear, MakeInt8Product
from shoal.kernels.interface import Kernels, MakeLinear, Norm, Projection
from shoal.kernels.reference.matmul import Stepwise, TorchInt8Matmul, TorchLinear

NATIVE = "native"
INT8_PRODUCTS: dict[str, MakeInt8Product] = {
    "torch": TorchInt8Matmul,
    "onednn": OnednnInt8Matmul,
}
_ROWS, _INPUTS, _OUTPUTS = 256, 576, 3072
_ROUNDS = 3
_TRIAL_S = 0.03
# The native kernels are quicker on few rows and on uncached weights, so a library must win by far.
_NATIVE_MARGIN = 1.5


@dataclass(frozen=True)
class CpuTuning:
    """The GFLOP/s on one thread, by dtype and implementation, of each matmul that runs here."""

    gflops: Mapping[str, Mapping[str, float]]
    weight_limits: Mapping[str, int]  # by int8 matmul

    def fastest_dtype(self) -> str:
        """Returns the dtype to use. A 16-bit one costs precision, so it has to win clearly."""
        single, half = (max(self.gflops[name].values()) for name in ("float32", "bfloat16"))
        return "bfloat16" if half > 1.2 * single else "float32"

    def fastest(self, kind: str) -> str:
        """Returns the name of the implementation to use for a dtype or for int8."""
        rates = self.gflops[kind]
        return max(rates, key=lambda name: rates[name] * (_NATIVE_MARGIN if name == NATIVE else 1))

    def kernels(self, dtype: str, library: Library | None) -> Kernels:
        """Returns the fastest kernels for this dtype."""
        chosen = self.fastest(dtype), self.fastest("int8")
        products = linears(library)[chosen[0]], int8_linears(library, self.weight_limits)[chosen[1]]
        if library is None:
            return Kernels(TorchAttention, *products)

        def use_threads(owned: int, borrowed: int) -> None:
            library.calls.use_threads(owned, borrowed)
            # torch's threads spin long after any operation, on the cores that ours then need.
            torch.set_num_threads(1 if chosen == (NATIVE, NATIVE) else owned)

        return Kernels(
            partial(plan_attention, library=library),
            *products,
            use_threads=use_threads,
            packed_linear=partial(packed_linear, library=library),
            repeatable=partial(ReplayedStep, library=library),
        )


def linears(library: Library | None) -> dict[str, MakeLinear]:
    """Returns the candidates for a floating-point projection, by name."""
    candidates: dict[str, MakeLinear] = {
        "torch": partial(Stepwise, product=TorchLinear),
        "onednn": partial(Stepwise, product=OnednnLinear),
    }
    if library is not None:
        candidates[NATIVE] = partial(NativeLinear, library=library)
    return candidates


def int8_linears(library: Library | None, limits: Mapping[str, int]) -> dict[str, MakeLinear]:
    """Returns the candidates for an int8 projection, by name."""
    candidates: dict[str, MakeLinear] = {
        name: partial(
            Stepwise, product=partial(Int8Linear, product=INT8_PRODUCTS[name], weight_limit=limit)
        )
        for name, limit in limits.items()
    }
    if library is not None:
        candidates[NATIVE] = partial(NativeLinear, library=library, int8=True)
    return candidates


def measure(library: Library | None) -> CpuTuning:
    """Times every candidate in about two seconds, in turns, so that noise favours none.

    The library must not have been given threads yet.
    """
    limits = {
        name: limit
        for name, product in INT8_PRODUCTS.items()
        if (limit := exact_weight_limit(product)) is not None
    }
    dtypes = "float32", "bfloat16", "float16"
    kinds = {name: (linears(library), getattr(torch, name)) for name in dtypes}
    kinds["int8"] = int8_linears(library, limits), torch.float32
    gflops: dict[str, dict[str, float]] = {kind: {} for kind in kinds}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(_ROUNDS):
            for kind, (candidates, dtype) in kinds.items():
                for name, rate in _rates(candidates, dtype).items():
                    gflops[kind][name] = max(gflops[kind].get(name, 0), rate)
    finally:
        torch.set_num_threads(threads)
    return CpuTuning(gflops, limits)


def exact_weight_limit(product: MakeInt8Product) -> int | None:
    """Returns the largest int8 weight that multiplies exactly, or None if it cannot run.

    Processors without VNNI add the multiplied pairs in 16 bits, which saturates unless the
    weights give up one bit.
    """
    for limit in (127, 63):
        weight = torch.full((64, 64), limit, dtype=torch.int8)
        try:
            out = product(weight, torch.ones(64))(torch.full((64, 64), 127.0))
        except (RuntimeError, AttributeError):
            return None
        if bool((out == 64 * 127 * limit).all()):
            return limit
    return None


def _rates(candidates: Mapping[str, MakeLinear], dtype: torch.dtype) -> dict[str, float]:
    x = torch.randn(_ROWS, _INPUTS).to(dtype)
    projection = Projection(
        torch.randn(_OUTPUTS, _INPUTS).to(dtype), norm=Norm(None, 1e-5), gated=True
    )
    rates = {}
    for name, make in candidates.items():
        try:
            linear = make(projection)
            linear(x[:1])
        except (RuntimeError, AttributeError):  # not in this build, or not for this processor
            continue
        times_s: list[float] = []
        while sum(times_s) < _TRIAL_S:
            started = time.perf_counter()
            linear(x)
            times_s.append(time.perf_counter() - started)
        rates[name] = 2 * _ROWS * _INPUTS * _OUTPUTS / min(times_s) / 1e9
    return rates
