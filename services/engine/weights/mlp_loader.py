"""Builds the second half of each layer: one MLP, or a mixture of experts."""

from dataclasses import dataclass, field, replace

from shoal.kernels.interface import GroupedLinear, MakeLinear, Projection
from shoal.kernels.reference.matmul import EachGroup
from shoal.services.engine.layers.decoder_layer import DenseMlp
from shoal.services.engine.layers.moe import MoeMlp, SharedExpert
from shoal.services.engine.spec import ExpertSpec
from shoal.services.engine.weights.projections import ProjectionReader


@dataclass(frozen=True)
class MlpLoader:
    """Loads each layer's MLP, dense or with experts."""

    reader: ProjectionReader
    # A device's grouped matmuls are unquantised, so every precision shares these.
    _moe_by_layer: dict[str, MoeMlp] = field(default_factory=dict, init=False)

    def mlp(self, index: int, make: MakeLinear) -> DenseMlp | MoeMlp:
        spec, layer = self.reader.spec, f"model.layers.{index}"
        if spec.experts and index in spec.experts.layers:
            return self._moe_by_layer.get(layer) or self._moe(layer, spec.experts, make)
        up, down = self._up_and_down(f"{layer}.mlp", spec.intermediate)
        norm = self.reader.norm(f"{layer}.post_attention_layernorm")
        return DenseMlp(make(replace(up, norm=norm)), make(down))

    def _moe(self, layer: str, experts: ExpertSpec, make: MakeLinear) -> MoeMlp:
        reader, hidden = self.reader, self.reader.spec.hidden
        grouped_linear, shared = reader.device.kernels.grouped_linear, None
        pairs = [self._expert(f"{layer}.mlp.experts", experts, i) for i in range(experts.count)]
        up, down = (_grouped(list(halves), reader, make) for halves in zip(*pairs, strict=True))
        if experts.shared_intermediate:
            halves = self._up_and_down(f"{layer}.mlp.shared_expert", experts.shared_intermediate)
            gate = reader.read(f"{layer}.mlp.shared_expert_gate.weight", 1, hidden)
            linear = reader.device.kernels.linear if grouped_linear else make
            shared = SharedExpert(gate, *map(linear, halves))
        router = reader.read(f"{layer}.mlp.gate.weight", experts.count, hidden)
        norm = reader.norm(f"{layer}.post_attention_layernorm")
        moe = MoeMlp(experts, norm, router, up, down, shared)
        if grouped_linear:
            self._moe_by_layer[layer] = moe
        return moe

    def _expert(self, name: str, experts: ExpertSpec, index: int) -> tuple[Projection, Projection]:
        """Reads one expert, from tensors of its own or from those that `transformers` stacks."""
        reader = self.reader
        if f"{name}.down_proj" not in reader.weights:
            return self._up_and_down(f"{name}.{index}", experts.intermediate)
        count, inner, hidden = experts.count, experts.intermediate, reader.spec.hidden
        up = reader.weights.read(f"{name}.gate_up_proj", count, 2 * inner, hidden)[index]
        down = reader.weights.read(f"{name}.down_proj", count, hidden, inner)[index]
        return Projection(reader.to_device(up), gated=True), Projection(reader.to_device(down))

    def _up_and_down(self, name: str, inner: int) -> tuple[Projection, Projection]:
        reader, hidden = self.reader, self.reader.spec.hidden
        up = reader.fused(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
        return replace(up, gated=True), reader.fused(inner, {f"{name}.down_proj": hidden})


def _grouped(
    projections: list[Projection], reader: ProjectionReader, make: MakeLinear
) -> GroupedLinear:
    grouped_linear = reader.device.kernels.grouped_linear
    return grouped_linear(projections) if grouped_linear else EachGroup([*map(make, projections)])
