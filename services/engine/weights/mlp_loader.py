"""Builds the second half of each layer: one MLP, or a mixture of experts."""

from dataclasses import dataclass, field, replace

from shoal.kernels.interface import GroupedLinear, MakeLinear, Projection
from shoal.kernels.reference.matmul import EachGroup
from shoal.services.engine.layers.decoder_layer import DenseMlp
from shoal.services.engine.layers.moe import MoeMlp, SharedExpert
from shoal.services.engine.spec import ExpertSpec
from shoal.services.engine.weights.projections import Projections


@dataclass(frozen=True)
class MlpLoader:
    source: Projections
    # By layer. A device's own grouped products are unquantised, so every precision shares them.
    _mixtures: dict[str, MoeMlp] = field(default_factory=dict, init=False)

    def mlp(self, index: int, make: MakeLinear) -> DenseMlp | MoeMlp:
        spec, layer = self.source.spec, f"model.layers.{index}"
        if spec.experts and index in spec.experts.layers:
            return self._mixtures.get(layer) or self._mixture(layer, spec.experts, make)
        up, down = self._halves(f"{layer}.mlp", spec.intermediate)
        norm = self.source.norm(f"{layer}.post_attention_layernorm")
        return DenseMlp(make(replace(up, norm=norm)), make(down))

    def _mixture(self, layer: str, experts: ExpertSpec, make: MakeLinear) -> MoeMlp:
        source, hidden = self.source, self.source.spec.hidden
        own, shared = source.device.kernels.grouped_linear, None
        each = [self._expert(f"{layer}.mlp.experts", experts, at) for at in range(experts.count)]
        up, down = (_grouped(list(halves), source, make) for halves in zip(*each, strict=True))
        if experts.shared_intermediate:
            halves = self._halves(f"{layer}.mlp.shared_expert", experts.shared_intermediate)
            gate = source.read(f"{layer}.mlp.shared_expert_gate.weight", 1, hidden)
            shared = SharedExpert(gate, *map(source.device.kernels.linear if own else make, halves))
        router = source.read(f"{layer}.mlp.gate.weight", experts.count, hidden)
        norm = source.norm(f"{layer}.post_attention_layernorm")
        mixture = MoeMlp(experts, norm, router, up, down, shared)
        if own:
            self._mixtures[layer] = mixture
        return mixture

    def _expert(self, name: str, experts: ExpertSpec, index: int) -> tuple[Projection, Projection]:
        """The hub has tensors for each expert. `transformers` can also save them stacked."""
        source = self.source
        if f"{name}.down_proj" not in source.weights:
            return self._halves(f"{name}.{index}", experts.intermediate)
        count, inner, hidden = experts.count, experts.intermediate, source.spec.hidden
        up = source.weights.read(f"{name}.gate_up_proj", count, 2 * inner, hidden)[index]
        down = source.weights.read(f"{name}.down_proj", count, hidden, inner)[index]
        return Projection(source.kept(up), gated=True), Projection(source.kept(down))

    def _halves(self, name: str, inner: int) -> tuple[Projection, Projection]:
        source, hidden = self.source, self.source.spec.hidden
        up = source.joined(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
        return replace(up, gated=True), source.joined(inner, {f"{name}.down_proj": hidden})


def _grouped(each: list[Projection], source: Projections, make: MakeLinear) -> GroupedLinear:
    own = source.device.kernels.grouped_linear
    return own(each) if own else EachGroup([*map(make, each)])
