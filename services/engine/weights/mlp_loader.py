"""Builds the second half of each layer: one MLP, or a mixture of experts."""

from dataclasses import dataclass, field, replace

import torch

from shoal.kernels.interface import MakeLinear, Norm
from shoal.services.engine.layers.activations import gate_for
from shoal.services.engine.layers.decoder_layer import DenseMlp
from shoal.services.engine.layers.moe import Experts, MoeMlp, Router, SharedExpert
from shoal.services.engine.spec import ExpertSpec
from shoal.services.engine.weights.adapter_loader import AdapterLoader
from shoal.services.engine.weights.expert_layouts import read_expert, read_mlp
from shoal.services.engine.weights.projections import ProjectionReader
from shoal.services.engine.weights.stored import prepare_experts


@dataclass(frozen=True)
class MlpLoader:
    """Loads each layer's MLP, dense or with experts."""

    reader: ProjectionReader
    adapters: AdapterLoader
    # A GPU multiplies by a quantised checkpoint's experts as they are, so precisions share them.
    _packed_experts: dict[str, Experts] = field(default_factory=dict, init=False)

    def mlp(self, index: int, make: MakeLinear) -> DenseMlp | MoeMlp:
        spec, layer = self.reader.spec, f"model.layers.{index}"
        norm_name = "pre_feedforward_layernorm" if spec.post_norms else "post_attention_layernorm"
        norm = self.reader.norm(f"{layer}.{norm_name}")
        if not (spec.experts and index in spec.experts.layers):
            return self._dense(f"{layer}.mlp", spec.intermediate, norm, make)
        return self._moe(f"{layer}.mlp", spec.experts, norm, make)

    def _dense(self, name: str, inner: int, norm: Norm | None, make: MakeLinear) -> DenseMlp:
        up, down = read_mlp(self.reader, name, inner)
        device, halves = self.reader.device, (f"{name}.gate_proj", f"{name}.up_proj")
        parts = dict.fromkeys(halves, (inner, self.reader.shard))
        adapters = self.adapters.for_precision(make)
        up_update = adapters.column_parallel(parts, norm)
        is_fused = self._is_gate_fused and up_update is None  # an update comes before the gate
        return DenseMlp(
            replace(up, norm=norm, gated=is_fused).prepare(make, device),
            gate_for(self.reader.spec.activation, is_fused),
            down.prepare(make, device),
            up_update,
            adapters.row_parallel(f"{name}.down_proj", inner),
        )

    def _moe(self, name: str, spec: ExpertSpec, norm: Norm, make: MakeLinear) -> MoeMlp:
        reader, kernels, shared = self.reader, self.reader.device.kernels, None
        if spec.shared_intermediate:
            mlp = self._dense(f"{name}.shared_expert", spec.shared_intermediate, None, make)
            gate_name, hidden = f"{name}.shared_expert_gate.weight", reader.spec.hidden
            gate = reader.read(gate_name, 1, hidden) if spec.shared_gate else None
            shared = SharedExpert(mlp, gate)
        if not (kernels.grouped_linear and reader.spec.weight_format):
            experts = self._experts(f"{name}.experts", spec, make)
        elif name in self._packed_experts:
            experts = self._packed_experts[name]
        else:
            experts = self._experts(f"{name}.experts", spec, kernels.linear)
            self._packed_experts[name] = experts
        return MoeMlp(norm, self._router(f"{name}.gate", spec), experts, shared)

    def _router(self, name: str, spec: ExpertSpec) -> Router:
        reader, shape = self.reader, (spec.count, self.reader.spec.hidden)
        if spec.sigmoid_routing:
            bias = reader.read_float32(f"{name}.e_score_correction_bias", spec.count)
            return Router(spec, reader.read_float32(f"{name}.weight", *shape), bias)
        weight = reader.read(f"{name}.weight", *shape)
        return Router(spec, weight, reader.read_optional(f"{name}.bias", spec.count))

    def _experts(self, name: str, spec: ExpertSpec, make: MakeLinear) -> Experts:
        pairs = [read_expert(self.reader, name, spec, index) for index in range(spec.count)]
        ups, downs = zip(*pairs, strict=True)
        biases = None
        if ups[0].bias is not None:
            assert not self._is_gate_fused  # a bias could not be added before a fused gate
            up_bias = torch.stack([up.bias for up in ups])
            biases = up_bias, torch.stack([down.bias for down in downs])
        device, gated = self.reader.device, self._is_gate_fused
        return Experts(
            prepare_experts([replace(up, bias=None, gated=gated) for up in ups], make, device),
            gate_for(self.reader.spec.activation, gated),
            prepare_experts([replace(down, bias=None) for down in downs], make, device),
            biases,
        )

    @property
    def _is_gate_fused(self) -> bool:
        return self.reader.spec.activation == "silu"
