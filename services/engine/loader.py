"""Builds a model's parts from its weights, which every family names alike."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from shoal.kernels.interface import GroupedLinear, Linear, MakeLinear, Norm, Projection
from shoal.kernels.reference.products import EachGroup
from shoal.services.engine.device import Device
from shoal.services.engine.experts import Mixture
from shoal.services.engine.layer import DenseMlp, Layer
from shoal.services.engine.spec import ExpertSpec, ModelSpec, YarnScaling
from shoal.services.engine.weights import Weights


@dataclass(frozen=True)
class Loader:
    weights: Weights
    spec: ModelSpec
    device: Device
    # By layer. A device's own grouped products are unquantised, so every precision shares them.
    _mixtures: dict[str, Mixture] = field(default_factory=dict, init=False)

    @cached_property
    def embedding(self) -> Tensor:
        """One copy for every precision, in its stored type: rows are converted on look-up."""
        shape = self.spec.vocabulary, self.spec.hidden
        stored = self.weights.read("model.embed_tokens.weight", *shape)
        return stored.to(self.device.place, copy=True)

    def head(self, make: MakeLinear | None = None) -> Linear:
        """Turns the last layer's output into logits."""
        spec = self.spec
        name = "model.embed_tokens" if spec.tied_embeddings else "lm_head"
        projection = self._projection(spec.hidden, {name: spec.vocabulary}, "model.norm")
        return (make or self.device.kernels.linear)(projection)

    def layer(self, index: int, make: MakeLinear) -> Layer:
        spec, name = self.spec, f"model.layers.{index}"
        output = {f"{name}.self_attn.o_proj": spec.hidden}
        experts = spec.experts if spec.experts and index in spec.experts.layers else None
        layer = Layer(
            spec,
            qkv=make(self.qkv(index)),
            head_norms=self.head_norms(index),
            output=make(self._projection(spec.heads * spec.head_dim, output)),
            mlp=self._mixture(name, experts, make) if experts else self._dense(name, make),
        )
        self.weights.require_all_read(f"{name}.")
        return layer

    def qkv(self, index: int) -> Projection:
        spec, name = self.spec, f"model.layers.{index}"
        q_width, k_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        widths = {"q": q_width, "k": k_width, "v": k_width}
        outputs = {f"{name}.self_attn.{part}_proj": width for part, width in widths.items()}
        projection = self._projection(spec.hidden, outputs, f"{name}.input_layernorm")
        if not spec.head_norms:
            projection.weight[:q_width] *= self._score_scale
            if projection.bias is not None:
                projection.bias[:q_width] *= self._score_scale
        return projection

    def head_norms(self, index: int) -> Tensor | None:
        """As `Layer` has them."""
        spec, name = self.spec, f"model.layers.{index}.self_attn"
        if not spec.head_norms:
            return None
        q, k = (self._read(f"{name}.{part}_norm.weight", spec.head_dim).float() for part in "qk")
        return torch.stack([q * self._score_scale] * spec.heads + [k] * spec.kv_heads)

    @property
    def _score_scale(self) -> float:
        """It goes into the last weights that the queries meet, so no kernel has to know of it."""
        scaling = self.spec.rope_scaling
        return scaling.score_scale if isinstance(scaling, YarnScaling) else 1

    def _dense(self, layer: str, make: MakeLinear) -> DenseMlp:
        up, down = self._mlp(f"{layer}.mlp", self.spec.intermediate)
        norm = self._norm(f"{layer}.post_attention_layernorm")
        return DenseMlp(make(replace(up, norm=norm)), make(down))

    def _mixture(self, layer: str, experts: ExpertSpec, make: MakeLinear) -> Mixture:
        if layer in self._mixtures:
            return self._mixtures[layer]
        own = self.device.kernels.grouped_linear
        each = [self._expert(f"{layer}.mlp.experts", experts, at) for at in range(experts.count)]
        products: list[GroupedLinear] = [
            own(projections) if own else EachGroup([*map(make, projections)])
            for projections in zip(*each, strict=True)
        ]
        router = self._read(f"{layer}.mlp.gate.weight", experts.count, self.spec.hidden)
        mixture = Mixture(
            experts, self._norm(f"{layer}.post_attention_layernorm"), router, *products
        )
        if own:
            self._mixtures[layer] = mixture
        return mixture

    def _expert(self, name: str, experts: ExpertSpec, index: int) -> tuple[Projection, Projection]:
        """The hub has tensors for each expert. `transformers` can also save them stacked."""
        if f"{name}.down_proj" not in self.weights:
            return self._mlp(f"{name}.{index}", experts.intermediate)
        count, inner, hidden = experts.count, experts.intermediate, self.spec.hidden
        up = self.weights.read(f"{name}.gate_up_proj", count, 2 * inner, hidden)[index]
        down = self.weights.read(f"{name}.down_proj", count, hidden, inner)[index]
        return Projection(self._kept(up), gated=True), Projection(self._kept(down))

    def _mlp(self, name: str, inner: int) -> tuple[Projection, Projection]:
        hidden = self.spec.hidden
        up = self._projection(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
        return replace(up, gated=True), self._projection(inner, {f"{name}.down_proj": hidden})

    def _projection(
        self, inputs: int, outputs: dict[str, int], norm_name: str | None = None
    ) -> Projection:
        """One product for all the named outputs, which share an input."""
        weight = torch.cat([self._read(f"{name}.weight", n, inputs) for name, n in outputs.items()])
        bias = None
        if f"{next(iter(outputs))}.bias" in self.weights:
            bias = torch.cat([self._read(f"{name}.bias", n) for name, n in outputs.items()])
        return Projection(weight, bias, self._norm(norm_name) if norm_name else None)

    def _norm(self, name: str) -> Norm:
        return Norm(self._read(f"{name}.weight", self.spec.hidden), self.spec.norm_eps)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self._kept(self.weights.read(name, *shape))

    def _kept(self, stored: Tensor) -> Tensor:
        return stored.to(self.device.place, self.device.dtype, copy=True)
