"""Finds this processor's fastest matrix products, which differ a hundredfold between models."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from shoal.kernels.cpu.onednn import OnednnInt8Product, OnednnLinear
from shoal.kernels.cpu.torch_attention import TorchAttention
from shoal.kernels.int8 import Int8Linear, MakeInt8Product
from shoal.kernels.interface import Kernels
from shoal.kernels.reference.products import MakeProduct, Stepwise, TorchInt8Product, TorchLinear

LINEARS: dict[str, MakeProduct] = {"torch": TorchLinear, "onednn": OnednnLinear}
INT8_PRODUCTS: dict[str, MakeInt8Product] = {
    "torch": TorchInt8Product,
    "onednn": OnednnInt8Product,
}
_ROWS, _INPUTS, _OUTPUTS = 512, 576, 1536
_ROUNDS = 4
_TRIAL_S = 0.05


@dataclass(frozen=True)
class CpuTuning:
    """GFLOP/s by type and implementation. What this processor cannot run is left out."""

    gflops: Mapping[str, Mapping[str, float]]
    weight_limits: Mapping[str, int]  # by int8 product

    def fastest_dtype(self) -> str:
        """A 16-bit type costs precision, so it has to win clearly."""
        single, half = (max(self.gflops[name].values()) for name in ("float32", "bfloat16"))
        return "bfloat16" if half > 1.2 * single else "float32"

    def fastest(self, dtype: str) -> str:
        rates = self.gflops[dtype]
        return max(rates, key=lambda name: rates[name])

    def kernels(self, dtype: str) -> Kernels:
        int8 = self.fastest("int8")
        int8_linear = partial(
            Int8Linear, product=INT8_PRODUCTS[int8], weight_limit=self.weight_limits[int8]
        )
        return Kernels(
            TorchAttention,
            partial(Stepwise, product=LINEARS[self.fastest(dtype)]),
            partial(Stepwise, product=int8_linear),
        )


def measure() -> CpuTuning:
    """Time every candidate, in about two seconds. They take turns, so a busy moment hurts none."""
    limits = {
        name: limit
        for name, product in INT8_PRODUCTS.items()
        if (limit := exact_weight_limit(product)) is not None
    }
    int8: dict[str, MakeProduct] = {
        name: partial(Int8Linear, product=INT8_PRODUCTS[name], weight_limit=limit)
        for name, limit in limits.items()
    }
    kinds = {name: (LINEARS, getattr(torch, name)) for name in ("float32", "bfloat16", "float16")}
    gflops: dict[str, dict[str, float]] = {}
    for _ in range(_ROUNDS):
        for kind, (candidates, dtype) in {**kinds, "int8": (int8, torch.float32)}.items():
            best = gflops.setdefault(kind, {})
            for name, rate in _rates(candidates, dtype).items():
                best[name] = max(best.get(name, 0), rate)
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


def _rates(candidates: Mapping[str, MakeProduct], dtype: torch.dtype) -> dict[str, float]:
    x = torch.randn(_ROWS, _INPUTS).to(dtype)
    weight = torch.randn(_OUTPUTS, _INPUTS).to(dtype)
    rates = {}
    for name, make in candidates.items():
        try:
            linear = make(weight, None)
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
