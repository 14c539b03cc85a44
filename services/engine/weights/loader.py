"""Builds a model's layers from its weights, which every supported family names alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from shoal.kernels.interface import Linear, MakeLinear, Norm
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.layers.decoder_layer import DecoderLayer
from shoal.services.engine.layers.lora import LowRank
from shoal.services.engine.layers.recurrent import RecurrentLayer
from shoal.services.engine.layers.rope import channel_order, query_scales
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.adapter_loader import AdapterLoader
from shoal.services.engine.weights.adapters import Adapter
from shoal.services.engine.weights.latent_loader import LatentLoader
from shoal.services.engine.weights.mlp_loader import MlpLoader
from shoal.services.engine.weights.projections import ProjectionReader, Shard
from shoal.services.engine.weights.recurrent_loader import load_recurrent
from shoal.services.engine.weights.stored import StoredProjection, fuse
from shoal.services.engine.weights.tensors import Weights


@dataclass(frozen=True)
class ModelLoader:
    """Loads the embedding, layers and LM head. `make` chooses a projection's precision."""

    weights: Weights
    spec: ModelSpec
    device: Device
    adapters: Sequence[Adapter] = ()

    @cached_property
    def embedding(self) -> Tensor:
        """The embedding, shared by all precisions. It keeps its stored dtype until a look-up."""
        shape = self.spec.vocabulary, self.spec.hidden
        stored = self.weights.read("model.embed_tokens.weight", *shape)
        return stored.to(self.device.place, copy=True)

    def head(self, make: MakeLinear | None = None) -> Linear:
        """Loads the final norm and the LM head, which turn the last layer's output into logits."""
        spec = self.spec
        name = "model.embed_tokens" if spec.tied_embeddings else "lm_head"
        projection = self._reader.projection(name, spec.vocabulary, spec.hidden)
        projection = replace(projection, norm=self._reader.norm("model.norm", spec.logit_scale))
        if not spec.tied_embeddings:
            self.weights.require_all_read(f"{name}.")
        return projection.prepare(make or self.device.kernels.linear, self.device)

    def layer(self, index: int, make: MakeLinear) -> DecoderLayer | RecurrentLayer:
        name = f"model.layers.{index}"
        layer: DecoderLayer | RecurrentLayer
        if self.spec.is_recurrent(index):
            layer = load_recurrent(self._reader, name, make, self._mlps.mlp(index, make))
        elif self.spec.latent:
            attention = LatentLoader(self._reader, self.spec.latent, index)
            layer = attention.layer(make, self._mlps.mlp(index, make))
        else:
            layer = self.attention_layer(index, make)
        self.weights.require_all_read(f"{name}.")
        return layer

    def kv_projection(self, index: int) -> StoredProjection:
        """Returns the projection to what a layer caches, before any `key_norms` and RoPE."""
        if self.spec.latent:
            fused = LatentLoader(self._reader, self.spec.latent, index).input_projection()
        else:
            fused, _ = self.qkv(index)
        return fused.select_outputs(torch.arange(len(fused.weight))[-self.spec.kv_width :])

    def key_norms(self, index: int) -> Tensor | None:
        """Returns the weights [norms, width] of any RMSNorms on the start of a cached row."""
        if self.spec.latent:
            return LatentLoader(self._reader, self.spec.latent, index).latent_norm()[None]
        norms = self._head_norms(index)
        return None if norms is None else norms[self.spec.heads :]

    def attention_layer(self, index: int, make: MakeLinear) -> DecoderLayer:
        spec, name = self.spec, f"model.layers.{index}"
        (qkv, gate), adapters = self.qkv(index), self._adapters.for_precision(make)
        q_width = spec.heads * spec.head_dim
        output = self._reader.row_parallel(f"{name}.self_attn.o_proj", spec.hidden, q_width)
        return DecoderLayer(
            spec,
            self.device.group,
            qkv=qkv.prepare(make, self.device),
            head_norms=self._head_norms(index),
            gate=gate.prepare(make, self.device) if spec.gated_attention else None,
            output=output.prepare(make, self.device),
            mlp=self._mlps.mlp(index, make),
            post_norms=self._post_norms(name) if spec.post_norms else None,
            sinks=self._sinks(name) if spec.attention(index).sinks else None,
            qkv_update=self._qkv_update(adapters, index, qkv.norm),
            output_update=adapters.row_parallel(f"{name}.self_attn.o_proj", q_width),
        )

    def qkv(self, index: int) -> tuple[StoredProjection, StoredProjection]:
        """Returns a layer's fused QKV projection, and that of any output gates."""
        reader = self._reader
        parts = [
            reader.projection(name, outputs, self.spec.hidden, shard)
            for name, (outputs, shard) in self._qkv_parts(index).items()
        ]
        norm = reader.norm(f"model.layers.{index}.input_layernorm")
        return self._arranged(index, replace(fuse(parts, self.device.dtype), norm=norm))

    def _qkv_update(self, adapters: AdapterLoader, index: int, norm: Norm | None) -> LowRank | None:
        update = adapters.column_parallel(self._qkv_parts(index), norm)
        if update is None:
            return None
        arranged, _ = self._arranged(index, StoredProjection(update.b))
        return replace(update, b=arranged.unpacked(self.device.dtype).weight)

    def _qkv_parts(self, index: int) -> dict[str, tuple[int, Shard]]:
        """Returns the query, key and value projections' names, each with its outputs and shard."""
        spec, name = self.spec, f"model.layers.{index}.self_attn"
        queries = spec.heads * spec.head_dim * (1 + spec.gated_attention), self._reader.shard
        keys = spec.kv_heads * spec.head_dim, self._reader.kv_shard
        return {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}

    def _arranged(
        self, index: int, stored: StoredProjection
    ) -> tuple[StoredProjection, StoredProjection]:
        """Orders and scales the outputs as attention takes them, and sets the gates apart.

        A checkpoint stores each head's gate after its query.
        """
        spec, widths = self.spec, [outputs for outputs, _ in self._qkv_parts(index).values()]
        q, k, v = torch.arange(len(stored.weight)).split(widths)
        q, k, order = q.view(spec.heads, -1), k.view(spec.kv_heads, -1), channel_order(spec)
        qkv = stored.select_outputs(torch.cat([q[:, order].flatten(), k[:, order].flatten(), v]))
        if not spec.head_norms:
            qkv.scale_outputs(query_scales(spec, index).repeat(spec.heads).to(self.device.place))
        return qkv, stored.select_outputs(q[:, spec.head_dim :].flatten())

    def _head_norms(self, index: int) -> Tensor | None:
        """Returns a layer's QK-norm weights [heads + kv_heads, head_dim], if the model has them."""
        spec, name, place = self.spec, f"model.layers.{index}.self_attn", self.device.place
        if not spec.head_norms:
            return None
        order = channel_order(spec).to(place)
        q, k = (self._reader.norm_weight(f"{name}.{x}_norm", spec.head_dim)[order] for x in "qk")
        q = q * query_scales(spec, index).to(place)
        return torch.stack([q] * spec.heads + [k] * spec.kv_heads)

    def _sinks(self, layer: str) -> Tensor:
        heads, shard = self.spec.heads, self._reader.shard
        sinks = self._reader.read_float32(f"{layer}.self_attn.sinks", heads * shard.count)
        return sinks[shard.span(heads)].clone()

    def _post_norms(self, layer: str) -> Tensor:
        names = (f"{layer}.post_{half}_layernorm" for half in ("attention", "feedforward"))
        return torch.stack([self._reader.norm_weight(name, self.spec.hidden) for name in names])

    @cached_property
    def _reader(self) -> ProjectionReader:
        return ProjectionReader(self.weights, self.spec, self.device)

    @cached_property
    def _mlps(self) -> MlpLoader:
        return MlpLoader(self._reader, self._adapters)

    @cached_property
    def _adapters(self) -> AdapterLoader:
        return AdapterLoader(self._reader, self.adapters)
