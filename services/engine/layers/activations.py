"""The gated activations of an MLP, for where its first matmul does not fuse them."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, silu

from shoal.services.engine.spec import Activation, ClampedSwiglu

Gate = Callable[[Tensor], Tensor]
"""Maps [rows, 2 * width] to [rows, width]. The first half of its input gates the second."""


def gate_for(activation: Activation, is_fused: bool) -> Gate:
    """Returns what is left to apply to an MLP's first projection."""
    if is_fused:
        return _already_gated
    if isinstance(activation, ClampedSwiglu):
        return partial(_clamped_swiglu, activation)
    return _geglu if activation == "gelu_tanh" else _swiglu


def _already_gated(x: Tensor) -> Tensor:
    return x


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return silu(gate) * up


def _geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return gelu(gate, approximate="tanh") * up


def _clamped_swiglu(spec: ClampedSwiglu, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    gate = gate.clamp(max=spec.limit)
    return gate * (spec.alpha * gate).sigmoid() * (up.clamp(-spec.limit, spec.limit) + 1)
