"""Finds this processor's fastest matrix products, which differ a hundredfold between models."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from shoal.kernels.cpu.attention import plan_attention
from shoal.kernels.cpu.library import Library
from shoal.kernels.cpu.matmul import NativeLinear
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
# Ours are quicker on few rows and on weights that are not cached, so a library has to win by far.
_NATIVE_MARGIN = 1.5


@dataclass(frozen=True)
class CpuTuning:
    """GFLOP/s on one thread, by type and implementation. What cannot run here is left out."""

    gflops: Mapping[str, Mapping[str, float]]
    weight_limits: Mapping[str, int]  # by int8 product

    def fastest_dtype(self) -> str:
        """A 16-bit type costs precision, so it has to win clearly."""
        single, half = (max(self.gflops[name].values()) for name in ("float32", "bfloat16"))
        return "bfloat16" if half > 1.2 * single else "float32"

    def fastest(self, kind: str) -> str:
        rates = self.gflops[kind]
        return max(rates, key=lambda name: rates[name] * (_NATIVE_MARGIN if name == NATIVE else 1))

    def kernels(self, dtype: str, library: Library | None) -> Kernels:
        chosen = self.fastest(dtype), self.fastest("int8")
        products = linears(library)[chosen[0]], int8_linears(library, self.weight_limits)[chosen[1]]
        if library is None:
            return Kernels(TorchAttention, *products)

        def use_threads(own: int, borrowed: int) -> None:
            library.calls.use_threads(own, borrowed)
            # torch's threads spin long after any operation, on the cores that ours then need.
            torch.set_num_threads(1 if chosen == (NATIVE, NATIVE) else own)

        return Kernels(
            partial(plan_attention, library=library),
            *products,
            use_threads=use_threads,
            repeatable=partial(ReplayedStep, library=library),
        )


def linears(library: Library | None) -> dict[str, MakeLinear]:
    found: dict[str, MakeLinear] = {
        "torch": partial(Stepwise, product=TorchLinear),
        "onednn": partial(Stepwise, product=OnednnLinear),
    }
    if library is not None:
        found[NATIVE] = partial(NativeLinear, library=library)
    return found


def int8_linears(library: Library | None, limits: Mapping[str, int]) -> dict[str, MakeLinear]:
    found: dict[str, MakeLinear] = {
        name: partial(
            Stepwise, product=partial(Int8Linear, product=INT8_PRODUCTS[name], weight_limit=limit)
        )
        for name, limit in limits.items()
    }
    if library is not None:
        found[NATIVE] = partial(NativeLinear, library=library, int8=True)
    return found


def measure(library: Library | None) -> CpuTuning:
    """Time every candidate, in about two seconds. They take turns, so a busy moment hurts none.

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
    """The largest weight whose products are exact, or None if the product cannot run.

    Processors without VNNI add pairs of products in 16 bits, which saturates unless the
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
