"""Builds a layer with latent attention. Every rank computes the whole latent, for its own heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.interface import MakeLinear, Norm
from shoal.services.engine.layers.decoder_layer import Mlp
from shoal.services.engine.layers.latent import LATENT_NORM_EPS, LatentLayer
from shoal.services.engine.layers.rope import yarn_scale
from shoal.services.engine.spec import LatentSpec
from shoal.services.engine.weights.projections import ProjectionReader
from shoal.services.engine.weights.stored import StoredProjection, fuse


@dataclass(frozen=True)
class LatentLoader:
    """Loads the attention of the layer with this index."""

    reader: ProjectionReader
    latent: LatentSpec
    index: int

    def layer(self, make: MakeLinear, mlp: Mlp) -> LatentLayer:
        reader, latent = self.reader, self.latent
        spec, device = reader.spec, reader.device
        outputs = spec.heads * (latent.plain_dim + latent.value_dim)
        stored = reader.projection(self._name("kv_b_proj"), outputs, latent.kv_rank, reader.shard)
        by_head = stored.unpacked(device.dtype).weight.view(spec.heads, -1, latent.kv_rank)
        output = reader.row_parallel(
            self._name("o_proj"), spec.hidden, spec.heads * latent.value_dim
        )
        return LatentLayer(
            spec,
            device.group,
            qkv=self.input_projection().prepare(make, device),
            head_norms=None,
            gate=None,
            output=output.prepare(make, device),
            mlp=mlp,
            query_up=self._query_up().prepare(make, device) if latent.query_rank else None,
            latent_norm=self.latent_norm(),
            key_up=by_head[:, : latent.plain_dim].clone(),
            value_up=by_head[:, latent.plain_dim :].transpose(1, 2).contiguous(),
        )

    def input_projection(self) -> StoredProjection:
        """Returns the one matmul of the layer's input, whose last outputs are to be cached."""
        reader, latent, hidden = self.reader, self.latent, self.reader.spec.hidden
        if latent.query_rank:
            queries = reader.projection(self._name("q_a_proj"), latent.query_rank, hidden)
        else:
            queries = self._queries("q_proj", hidden)
        cached = reader.projection(self._name("kv_a_proj_with_mqa"), reader.spec.kv_width, hidden)
        cached = cached.select_outputs(self._channel_order(latent.kv_rank))
        norm = reader.norm(f"model.layers.{self.index}.input_layernorm")
        return replace(fuse([queries, cached], reader.device.dtype), norm=norm)

    def latent_norm(self) -> Tensor:
        return self.reader.norm_weight(self._name("kv_a_layernorm"), self.latent.kv_rank)

    def _query_up(self) -> StoredProjection:
        rank = self.latent.query_rank
        assert rank is not None
        weight = self.reader.read(self._name("q_a_layernorm.weight"), rank)
        return replace(self._queries("q_b_proj", rank), norm=Norm(weight, LATENT_NORM_EPS))

    def _queries(self, part: str, inputs: int) -> StoredProjection:
        """Reads the projection to this rank's heads' queries, ordered and scaled for attention."""
        reader, latent, spec = self.reader, self.latent, self.reader.spec
        width = latent.plain_dim + latent.rope_dim
        stored = reader.projection(self._name(part), spec.heads * width, inputs, reader.shard)
        by_head = torch.arange(spec.heads * width).view(spec.heads, width)
        queries = stored.select_outputs(by_head[:, self._channel_order(latent.plain_dim)].flatten())
        scales = torch.full([width], spec.query_scale)
        scales[latent.plain_dim :] *= yarn_scale(spec, self.index)
        queries.scale_outputs(scales.repeat(spec.heads).to(reader.device.place))
        return queries

    def _channel_order(self, leading: int) -> Tensor:
        """Returns the order that puts RoPE's pairs half apart, after so many other channels."""
        positional = torch.arange(leading, leading + self.latent.rope_dim)
        if self.latent.rope_interleaved:
            positional = positional.view(-1, 2).T.flatten()
        return torch.cat([torch.arange(leading), positional])

    def _name(self, part: str) -> str:
        return f"model.layers.{self.index}.self_attn.{part}"
