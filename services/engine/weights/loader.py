"""Builds a model's layers from its weights, which every supported family names alike."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from shoal.kernels.interface import Linear, MakeLinear
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.layers.decoder_layer import DecoderLayer
from shoal.services.engine.layers.recurrent import RecurrentLayer
from shoal.services.engine.layers.rope import channel_order, query_scales
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.mlp_loader import MlpLoader
from shoal.services.engine.weights.projections import ProjectionReader
from shoal.services.engine.weights.recurrent_loader import load_recurrent
from shoal.services.engine.weights.stored import StoredProjection, fuse
from shoal.services.engine.weights.tensors import Weights


@dataclass(frozen=True)
class ModelLoader:
    """Loads the embedding, layers and LM head. `make` chooses a projection's precision."""

    weights: Weights
    spec: ModelSpec
    device: Device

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
        if not self.spec.is_recurrent(index):
            return self.attention_layer(index, make)
        name = f"model.layers.{index}"
        layer = load_recurrent(self._reader, name, make, self._mlps.mlp(index, make))
        self.weights.require_all_read(f"{name}.")
        return layer

    def attention_layer(self, index: int, make: MakeLinear) -> DecoderLayer:
        spec, name = self.spec, f"model.layers.{index}"
        qkv, gate = self.qkv(index)
        q_width = spec.heads * spec.head_dim
        output = self._reader.row_parallel(f"{name}.self_attn.o_proj", spec.hidden, q_width)
        layer = DecoderLayer(
            spec,
            self.device.group,
            qkv=qkv.prepare(make, self.device),
            head_norms=self.head_norms(index),
            gate=gate.prepare(make, self.device) if spec.gated_attention else None,
            output=output.prepare(make, self.device),
            mlp=self._mlps.mlp(index, make),
            post_norms=self._post_norms(name) if spec.post_norms else None,
            sinks=self._sinks(name) if spec.attention(index).sinks else None,
        )
        self.weights.require_all_read(f"{name}.")
        return layer

    def qkv(self, index: int) -> tuple[StoredProjection, StoredProjection]:
        """Returns a layer's fused QKV projection, and that of its output gates, which may be empty.

        A checkpoint stores each head's gate after its query.
        """
        spec, name = self.spec, f"model.layers.{index}"
        q_width, k_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        widths = {"q": q_width * (1 + spec.gated_attention), "k": k_width, "v": k_width}
        reader = self._reader
        shards = {"q": reader.shard, "k": reader.kv_shard, "v": reader.kv_shard}
        parts = [
            reader.projection(f"{name}.self_attn.{part}_proj", width, spec.hidden, shards[part])
            for part, width in widths.items()
        ]
        stored = replace(
            fuse(parts, self.device.dtype), norm=reader.norm(f"{name}.input_layernorm")
        )
        q, k, v = torch.arange(len(stored.weight)).split(list(widths.values()))
        q, k, order = q.view(spec.heads, -1), k.view(spec.kv_heads, -1), channel_order(spec)
        qkv = stored.select_outputs(torch.cat([q[:, order].flatten(), k[:, order].flatten(), v]))
        if not spec.head_norms:
            qkv.scale_outputs(query_scales(spec, index).repeat(spec.heads).to(self.device.place))
        return qkv, stored.select_outputs(q[:, spec.head_dim :].flatten())

    def head_norms(self, index: int) -> Tensor | None:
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
        return MlpLoader(self._reader)
