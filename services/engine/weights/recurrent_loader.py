"""Builds a recurrent layer, from either of the ways in which its projections are stored."""

import torch

from shoal.kernels.interface import MakeLinear, Projection
from shoal.services.engine.layers.decoder_layer import Mlp
from shoal.services.engine.layers.recurrent import RecurrentLayer
from shoal.services.engine.spec import RecurrenceSpec
from shoal.services.engine.weights.projections import ProjectionReader, select_outputs


def load_recurrent(
    reader: ProjectionReader, layer: str, make: MakeLinear, mlp: Mlp
) -> RecurrentLayer:
    spec, name = reader.spec.recurrence, f"{layer}.linear_attn"
    assert spec is not None
    is_interleaved = f"{name}.in_proj_qkvz.weight" in reader.weights
    project, gate = (_read_interleaved if is_interleaved else _read_separate)(reader, spec, layer)
    conv_weight = reader.read_float32(f"{name}.conv1d.weight", spec.channels, 1, spec.conv_width)
    return RecurrentLayer(
        spec,
        reader.spec.norm_eps,
        reader.device.kernels.delta_rule,
        project=make(project),
        conv_weight=conv_weight[:, 0].T.contiguous(),
        decay_rates=reader.read_float32(f"{name}.A_log", spec.value_heads).exp(),
        dt_bias=reader.read_float32(f"{name}.dt_bias", spec.value_heads),
        norm=reader.read_float32(f"{name}.norm.weight", spec.value_dim),
        gate=make(gate),
        output=make(reader.fused(spec.value_width, {f"{name}.out_proj": reader.spec.hidden})),
        mlp=mlp,
    )


def _read_separate(
    reader: ProjectionReader, spec: RecurrenceSpec, layer: str
) -> tuple[Projection, Projection]:
    """Returns the scan's and the gate's projections, from Qwen3.5's separate tensors."""
    scanned = {"qkv": spec.channels, "b": spec.value_heads, "a": spec.value_heads}
    gate = {"z": spec.value_width}
    return _fused_in_proj(reader, layer, scanned), _fused_in_proj(reader, layer, gate)


def _read_interleaved(
    reader: ProjectionReader, spec: RecurrenceSpec, layer: str
) -> tuple[Projection, Projection]:
    """Returns the scan's and the gate's projections, from Qwen3-Next's interleaved tensors.

    Those keep each key head's outputs together: its query, its key, and its value heads' outputs.
    """
    group = spec.value_heads // spec.key_heads
    widths = {"qkvz": spec.channels + spec.value_width, "ba": 2 * spec.value_heads}
    stored = _fused_in_proj(reader, layer, widths)
    qkvz, ba = torch.arange(len(stored.weight)).split(list(widths.values()))
    parts = [spec.key_dim] * 2 + [group * spec.value_dim] * 2
    *channels, gate = qkvz.view(spec.key_heads, -1).split(parts, dim=1)
    scanned = [*channels, *ba.view(spec.key_heads, -1).split(group, dim=1)]
    order = torch.cat([part.flatten() for part in scanned])
    return select_outputs(stored, order), select_outputs(stored, gate.flatten())


def _fused_in_proj(reader: ProjectionReader, layer: str, widths: dict[str, int]) -> Projection:
    outputs = {f"{layer}.linear_attn.in_proj_{part}": width for part, width in widths.items()}
    return reader.fused(reader.spec.hidden, outputs, f"{layer}.input_layernorm")
