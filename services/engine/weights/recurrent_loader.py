"""Builds a recurrent layer, from either of the ways in which its projections are stored."""

import torch

from shoal.kernels.interface import MakeLinear, Projection
from shoal.services.engine.layers.decoder_layer import Mlp
from shoal.services.engine.layers.recurrent import RecurrentLayer
from shoal.services.engine.spec import RecurrenceSpec
from shoal.services.engine.weights.projections import Projections, some_outputs


def load_recurrent(source: Projections, layer: str, make: MakeLinear, mlp: Mlp) -> RecurrentLayer:
    spec, name = source.spec.recurrence, f"{layer}.linear_attn"
    assert spec is not None
    is_interleaved = f"{name}.in_proj_qkvz.weight" in source.weights
    project, gate = (_interleaved if is_interleaved else _apart)(source, spec, layer)
    receivers = source.precise(f"{name}.conv1d.weight", spec.channels, 1, spec.receivers)
    return RecurrentLayer(
        spec,
        source.spec.norm_eps,
        source.device.kernels.delta_rule,
        project=make(project),
        receivers=receivers[:, 0].T.contiguous(),
        rates=source.precise(f"{name}.A_log", spec.value_heads).exp(),
        step_bias=source.precise(f"{name}.dt_bias", spec.value_heads),
        norm=source.precise(f"{name}.norm.weight", spec.value_dim),
        gate=make(gate),
        output=make(source.joined(spec.value_width, {f"{name}.out_proj": source.spec.hidden})),
        mlp=mlp,
    )


def _apart(source: Projections, spec: RecurrenceSpec, layer: str) -> tuple[Projection, Projection]:
    scanned = {"qkv": spec.channels, "b": spec.value_heads, "a": spec.value_heads}
    return _joined(source, layer, scanned), _joined(source, layer, {"z": spec.value_width})


def _interleaved(
    source: Projections, spec: RecurrenceSpec, layer: str
) -> tuple[Projection, Projection]:
    """Each key head's outputs are together: its query, its key, and its value heads' own."""
    group = spec.value_heads // spec.key_heads
    widths = {"qkvz": spec.channels + spec.value_width, "ba": 2 * spec.value_heads}
    whole = _joined(source, layer, widths)
    wide, narrow = torch.arange(len(whole.weight)).split(list(widths.values()))
    parts = [spec.key_dim] * 2 + [group * spec.value_dim] * 2
    *channels, gate = wide.view(spec.key_heads, -1).split(parts, dim=1)
    scanned = [*channels, *narrow.view(spec.key_heads, -1).split(group, dim=1)]
    order = torch.cat([part.flatten() for part in scanned])
    return some_outputs(whole, order), some_outputs(whole, gate.flatten())


def _joined(source: Projections, layer: str, widths: dict[str, int]) -> Projection:
    outputs = {f"{layer}.linear_attn.in_proj_{part}": width for part, width in widths.items()}
    return source.joined(source.spec.hidden, outputs, f"{layer}.input_layernorm")
