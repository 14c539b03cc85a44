"""The Llama family's weights and arithmetic."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from shoal.kernels.interface import Linear, MakeLinear, Norm, Projection
from shoal.services.engine.device import Device
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights import Weights


@dataclass(frozen=True)
class LlamaLayer:
    """What a layer does before attention, and what it does after."""

    spec: ModelSpec
    qkv: Linear  # of the normalised input
    output: Linear
    gated_up: Linear  # likewise
    down: Linear

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Queries [rows, heads, head_dim] and kv [rows, 2, kv_heads, head_dim], before RoPE."""
        spec = self.spec
        heads = self.qkv(hidden).unflatten(1, (-1, spec.head_dim))
        return heads[:, : spec.heads], heads[:, spec.heads :].unflatten(1, (2, spec.kv_heads))

    def mix(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The next layer's input."""
        hidden = self.output(attended.flatten(1), residual=hidden)
        return self.down(self.gated_up(hidden), residual=hidden)


@dataclass(frozen=True)
class LlamaLoader:
    weights: Weights
    spec: ModelSpec
    device: Device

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

    def layer(self, index: int, make: MakeLinear) -> LlamaLayer:
        spec = self.spec
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        q_width, k_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = {
            f"{attention}.q_proj": q_width,
            f"{attention}.k_proj": k_width,
            f"{attention}.v_proj": k_width,
        }
        gate_up = dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], spec.intermediate)
        up = self._projection(spec.hidden, gate_up, f"{layer}.post_attention_layernorm")
        return LlamaLayer(
            spec,
            qkv=make(self._projection(spec.hidden, qkv, f"{layer}.input_layernorm")),
            output=make(self._projection(q_width, {f"{attention}.o_proj": spec.hidden})),
            gated_up=make(replace(up, gated=True)),
            down=make(self._projection(spec.intermediate, {f"{mlp}.down_proj": spec.hidden})),
        )

    def _projection(
        self, inputs: int, outputs: dict[str, int], norm_name: str | None = None
    ) -> Projection:
        """One product for all the named outputs, which share an input."""
        weight = torch.cat([self._read(f"{name}.weight", n, inputs) for name, n in outputs.items()])
        bias = norm = None
        if f"{next(iter(outputs))}.bias" in self.weights:
            bias = torch.cat([self._read(f"{name}.bias", n) for name, n in outputs.items()])
        if norm_name is not None:
            norm = Norm(self._read(f"{norm_name}.weight", inputs), self.spec.norm_eps)
        return Projection(weight, bias, norm)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.device.place, self.device.dtype, copy=True)
