"""Builds a recurrent layer, from either of the ways in which its projections are stored."""

import torch

from shoal.kernels.interface import MakeLinear
from shoal.services.engine.layers.decoder_layer import Mlp
from shoal.services.engine.layers.recurrent import RecurrentLayer
from shoal.services.engine.spec import RecurrenceSpec
from shoal.services.engine.weights.projections import ProjectionReader
from shoal.services.engine.weights.stored import StoredProjection


def load_recurrent(
    reader: ProjectionReader, layer: str, make: MakeLinear, mlp: Mlp
) -> RecurrentLayer:
    spec, name = reader.spec.recurrence, f"{layer}.linear_attn"
    assert spec is not None
    stored = (f"{name}.in_proj_qkvz.{part}" for part in ("weight", "weight_packed", "qweight"))
    is_interleaved = any(tensor in reader.weights for tensor in stored)
    project, gate = (_read_interleaved if is_interleaved else _read_separate)(reader, spec, layer)
    conv_weight = reader.read_float32(f"{name}.conv1d.weight", spec.channels, 1, spec.conv_width)
    output = reader.projection(f"{name}.out_proj", reader.spec.hidden, spec.value_width)
    return RecurrentLayer(
        spec,
        reader.spec.norm_eps,
        reader.device.kernels.delta_rule,
        project=project.prepare(make, reader.device),
        conv_weight=conv_weight[:, 0].T.contiguous(),
        decay_rates=reader.read_float32(f"{name}.A_log", spec.value_heads).exp(),
        dt_bias=reader.read_float32(f"{name}.dt_bias", spec.value_heads),
        norm=reader.read_float32(f"{name}.norm.weight", spec.value_dim),
        gate=gate.prepare(make, reader.device),
        output=output.prepare(make, reader.device),
        mlp=mlp,
    )


def _read_separate(
    reader: ProjectionReader, spec: RecurrenceSpec, layer: str
) -> tuple[StoredProjection, StoredProjection]:
    """Returns the scan's and the gate's projections, from Qwen3.5's separate tensors."""
    scanned = {"qkv": spec.channels, "b": spec.value_heads, "a": spec.value_heads}
    gate = {"z": spec.value_width}
    return _fused_in_proj(reader, layer, scanned), _fused_in_proj(reader, layer, gate)


def _read_interleaved(
    reader: ProjectionReader, spec: RecurrenceSpec, layer: str
) -> tuple[StoredProjection, StoredProjection]:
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
    return stored.select_outputs(order), stored.select_outputs(gate.flatten())


def _fused_in_proj(
    reader: ProjectionReader, layer: str, widths: dict[str, int]
) -> StoredProjection:
    outputs = {f"{layer}.linear_attn.in_proj_{part}": width for part, width in widths.items()}
    return reader.fused(reader.spec.hidden, outputs, f"{layer}.input_layernorm")
