"""A Gated DeltaNet layer, which keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from shoal.kernels.interface import DeltaRule, Linear
from shoal.services.engine.layers.decoder_layer import Mlp, norm_heads
from shoal.services.engine.spec import RecurrenceSpec


class LayerState(NamedTuple):
    """One recurrent layer's float32 state for some sequences. It is replaced, never mutated."""

    conv_inputs: Tensor  # the convolution's last inputs: [sequences, conv_width - 1, channels]
    matrix: Tensor  # [sequences, value heads, key_dim, value_dim]


def state_shapes(spec: RecurrenceSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shapes of one sequence's `LayerState`."""
    conv = 1, spec.conv_width - 1, spec.channels
    matrix = 1, spec.value_heads, spec.key_dim, spec.value_dim
    return conv, matrix


@dataclass(frozen=True)
class RecurrentLayer:
    """One Gated DeltaNet layer's weights. The caller keeps the state between scans."""

    spec: RecurrenceSpec
    norm_eps: float
    delta_rule: DeltaRule
    project: Linear  # with the input norm; gives the conv's channels, then beta and dt by head
    conv_weight: Tensor  # [conv_width, channels]; float32, as are the other tensors
    decay_rates: Tensor  # [value heads]
    dt_bias: Tensor
    norm: Tensor  # the RMSNorm weight for each head's output
    gate: Linear  # with the input norm fused in
    output: Linear
    mlp: Mlp

    def zero_state(self) -> LayerState:
        return LayerState(*map(self.conv_weight.new_zeros, state_shapes(self.spec)))

    def scan(self, projected: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        """Runs the convolution and the delta rule, and returns the outputs and the new state.

        It maps [sequences, rows, projected] to [sequences, rows, value heads, value_dim].
        """
        spec, rows = self.spec, projected.shape[1]
        new, strengths, dt = projected.split([spec.channels, *[spec.value_heads] * 2], dim=2)
        inputs = torch.cat([state.conv_inputs, new], dim=1)
        convolved = inputs[:, :rows] * self.conv_weight[0]
        for tap in range(1, spec.conv_width):
            convolved.addcmul_(inputs[:, tap : tap + rows], self.conv_weight[tap])
        widths = [spec.key_width, spec.key_width, spec.value_width]
        queries, keys, values = silu(convolved).to(projected.dtype).split(widths, dim=2)
        outputs, matrix = self.delta_rule(
            queries.unflatten(2, (-1, spec.key_dim)),
            keys.unflatten(2, (-1, spec.key_dim)),
            values.unflatten(2, (-1, spec.value_dim)),
            -self.decay_rates * softplus(dt + self.dt_bias),
            strengths.sigmoid(),
            state.matrix,
        )
        return outputs, LayerState(inputs[:, rows:].clone(), matrix)

    def mix(self, hidden: Tensor, outputs: Tensor) -> Tensor:
        """Applies the gate, output projection and MLP, and returns the next layer's input."""
        gated = norm_heads(outputs, self.norm, self.norm_eps).flatten(1) * silu(self.gate(hidden))
        hidden = self.output(gated, hidden)
        return self.mlp(hidden, hidden)
