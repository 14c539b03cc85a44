"""Runs rows through a range of layers against the KV cache. All of the engine builds on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from torch import Tensor

from shoal.kernels.interface import (
    MakeLinear,
    PagedAttention,
    PlainAttention,
    RecordedAttention,
    SequenceSlice,
)
from shoal.kernels.paging import RecordedRows
from shoal.kernels.reference.latent import LatentAttention
from shoal.kernels.upload import upload
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.layers.lora import NO_ADAPTER
from shoal.services.engine.layers.mixed_attention import MixedAttention, MixedRecordedAttention
from shoal.services.engine.layers.recurrent import RecurrentLayer
from shoal.services.engine.layers.rope import frequencies
from shoal.services.engine.state import Scan
from shoal.services.engine.weights.loader import ModelLoader


@dataclass(frozen=True)
class LayerView:
    """A layer's tensors just before attention, when the rows are already in the cache."""

    index: int
    hidden: Tensor  # the layer's input
    queries: Tensor  # before RoPE; empty in a recurrent layer
    kv: Tensor  # before RoPE; empty in a recurrent layer


LayerHook = Callable[[LayerView], None]

_Plan = TypeVar("_Plan")


class Model:
    """The layers in one precision. Models of different precisions may share a cache."""

    def __init__(
        self, loader: ModelLoader, linear: MakeLinear, cache: PagedCache, depth: int | None = None
    ) -> None:
        """Loads the layers, or with `depth` only that many of the lowest."""
        self.spec = loader.spec
        self.device = loader.device
        self.linear = linear
        self.cache = cache
        self.layers = [loader.layer(index, linear) for index in range(depth or self.spec.layers)]
        attention = [self.spec.attention(index) for index in range(self.spec.layers)]
        self._windows = [layer.window for layer in attention]
        ropes = [replace(layer, window=None) for layer in attention]
        self._rope_layers = [ropes.index(rope) for rope in ropes]  # the first with the same RoPE
        self._frequencies = {
            index: frequencies(self.spec, index).to(self.device.place)
            for index in self._rope_layers
        }
        # Each layer's pages, followed by those of the layers above, which a Band's table may use.
        pages = cache.layers.flatten(0, 1)
        planes = map(self.spec.planes_below, range(self.spec.layers))
        self._pages = [pages[plane * cache.blocks :] for plane in planes]
        self._embedding = loader.embedding

    @property
    def frequencies(self) -> Tensor:
        """RoPE's frequencies, in a model whose layers all have the same ones."""
        (only,) = self._frequencies.values()
        return only

    def frequencies_of(self, layer: int) -> Tensor:
        return self._frequencies[self._rope_layers[layer]]

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.look_up(upload(tokens, self.device.place))

    def look_up(self, tokens: Tensor) -> Tensor:
        """Returns the embeddings of token ids that are already on the device."""
        rows, scale = self._embedding.index_select(0, tokens), self.spec.embedding_scale
        return (rows if scale == 1 else rows.float() * scale).to(self.device.dtype)

    def adapters_of(self, runs: Sequence[tuple[int, int]]) -> Tensor | None:
        """Returns each row's LoRA adapter if any has one, given pairs of an adapter and rows."""
        if all(adapter == NO_ADAPTER for adapter, _ in runs):
            return None
        return upload([adapter for adapter, rows in runs for _ in range(rows)], self.device.place)

    def plan(self, rows: Sequence[SequenceSlice]) -> PagedAttention:
        """Prepares paged attention for a batch. The result serves every layer."""
        if self.spec.latent:
            return LatentAttention(rows, self.cache.block_size, self.frequencies)
        plan = partial(self.device.kernels.plan_attention, rows, self.cache.block_size)
        plans = self._for_each_layer(plan)
        return MixedAttention(plans, self.cache.layers) if len(plans) > 1 else plans[0]

    def plan_recorded(self, rows: RecordedRows) -> RecordedAttention:
        """Prepares attention for a recorded step, on a device that captures graphs."""
        assert self.device.kernels.plan_recorded is not None
        plan = partial(self.device.kernels.plan_recorded, rows, self.cache.block_size)
        plans = self._for_each_layer(plan)
        return MixedRecordedAttention(plans, self.cache.layers) if len(plans) > 1 else plans[0]

    def _for_each_layer(self, plan: Callable[[Tensor], _Plan]) -> list[_Plan]:
        """Plans once for each RoPE. Returns every layer's plan, or the only one."""
        plans = {layer: plan(values) for layer, values in self._frequencies.items()}
        return [plans[layer] for layer in self._rope_layers] if len(plans) > 1 else [plans[0]]

    def run(
        self,
        hidden: Tensor,
        batch: PlainAttention,
        layers: range,
        *,
        scan: Scan | None = None,
        watch: LayerHook | None = None,
        cache_only: bool = False,
        adapters: Tensor | None = None,
    ) -> Tensor:
        """Writes the rows' KV cache in these layers, and returns the last layer's output.

        With `cache_only` the last layer stops once it has cached, and its input is returned.
        Recurrent layers need `scan`. The model's last layer is never one. `adapters` is from
        `adapters_of`.
        """
        for index in layers:
            layer, pages = self.layers[index], self._pages[index]
            if isinstance(layer, RecurrentLayer):
                assert scan is not None
                if watch is not None:
                    watch(LayerView(index, hidden, hidden[:, :0], hidden[:, :0]))
                hidden = layer.mix(hidden, scan(index, layer, hidden))
                continue
            queries, kv = layer.project(hidden, adapters)
            batch.write(kv, pages)
            if watch is not None:
                watch(LayerView(index, hidden, queries, kv))
            if cache_only and index == layers[-1]:
                break
            attended = batch.attend(queries, pages, self._windows[index], sinks=layer.sinks)
            hidden = layer.mix(hidden, attended, adapters)
        return hidden
