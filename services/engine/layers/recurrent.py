"""A gated delta net: a layer that keeps a memory of fixed size in place of keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from shoal.kernels.interface import DeltaRule, Linear
from shoal.services.engine.layers.decoder_layer import Mlp, norm_heads
from shoal.services.engine.spec import RecurrenceSpec


class LayerState(NamedTuple):
    """One layer's, for some sequences. It is float32, and is replaced but never written to."""

    recent: Tensor  # the convolution's last inputs: [sequences, taps - 1, channels]
    matrix: Tensor  # [sequences, value heads, key_dim, value_dim]


def memory_shapes(spec: RecurrenceSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one sequence."""
    return (1, spec.receivers - 1, spec.channels), (
        1,
        spec.value_heads,
        spec.key_dim,
        spec.value_dim,
    )


@dataclass(frozen=True)
class RecurrentLayer:
    spec: RecurrenceSpec
    norm_eps: float
    rule: DeltaRule
    project: Linear  # of the normalised input: the channels, then strengths and steps by head
    receivers: Tensor  # [taps, channels]; float32, as are the other tensors
    rates: Tensor  # of decay, by head
    step_bias: Tensor
    norm: Tensor  # of each head's output
    gate: Linear  # of the normalised input
    output: Linear
    mlp: Mlp

    def blank(self) -> LayerState:
        return LayerState(*map(self.receivers.new_zeros, memory_shapes(self.spec)))

    def scan(self, projected: Tensor, before: LayerState) -> tuple[Tensor, LayerState]:
        """[sequences, rows, projected] -> [sequences, rows, value heads, value_dim]."""
        spec, rows = self.spec, projected.shape[1]
        new, strengths, steps = projected.split([spec.channels, *[spec.value_heads] * 2], dim=2)
        inputs = torch.cat([before.recent, new], dim=1)
        mixed = inputs[:, :rows] * self.receivers[0]
        for at in range(1, spec.receivers):
            mixed.addcmul_(inputs[:, at : at + rows], self.receivers[at])
        widths = [spec.key_width, spec.key_width, spec.value_width]
        queries, keys, values = silu(mixed).to(projected.dtype).split(widths, dim=2)
        read, matrix = self.rule(
            queries.unflatten(2, (-1, spec.key_dim)),
            keys.unflatten(2, (-1, spec.key_dim)),
            values.unflatten(2, (-1, spec.value_dim)),
            -self.rates * softplus(steps + self.step_bias),
            strengths.sigmoid(),
            before.matrix,
        )
        return read, LayerState(inputs[:, rows:].clone(), matrix)

    def mix(self, hidden: Tensor, read: Tensor) -> Tensor:
        """The next layer's input."""
        gated = norm_heads(read, self.norm, self.norm_eps).flatten(1) * silu(self.gate(hidden))
        hidden = self.output(gated, hidden)
        return self.mlp(hidden, hidden)
