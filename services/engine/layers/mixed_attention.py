"""Attention for a model whose layers differ in RoPE. A kernel's plan knows only one RoPE."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor

from shoal.kernels.interface import PagedAttention, RecordedAttention

Plan = TypeVar("Plan", bound=RecordedAttention)


class MixedRecordedAttention(Generic[Plan]):
    """Passes each call to the plan of the layer whose pages it is given."""

    def __init__(self, plans: Sequence[Plan], layers: Tensor) -> None:
        """`layers` is the whole cache, and `plans` has an entry for each of its layers."""
        self._plans = plans
        self._first, self._stride = int(layers.storage_offset()), layers.stride(0)

    def write(self, kv: Tensor, pages: Tensor) -> None:
        self._plan_of(pages).write(kv, pages)

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        return self._plan_of(pages).attend(queries, pages, window, sinks=sinks)

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        self._plan_of(pages).add_key_weights(queries, pages, out)

    def _plan_of(self, pages: Tensor) -> Plan:
        return self._plans[(int(pages.storage_offset()) - self._first) // self._stride]


class MixedAttention(MixedRecordedAttention[PagedAttention]):
    """Does the same for all of `PagedAttention`."""

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        for layer_kv, pages in zip(kv.unbind(1), layers, strict=True):
            self.write(layer_kv, pages)

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return self._plan_of(pages).attend(queries, pages, window, kept, sinks=sinks)

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        return self._plan_of(pages).peaks(queries, pages, window)
