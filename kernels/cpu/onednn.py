"""Runs matmuls through oneDNN, with the weight packed once for the processor."""

import torch
from torch import Tensor

_TYPICAL_ROWS = 512
_ZERO_POINT = 128  # the fast instructions multiply unsigned activations by signed weights


class OnednnLinear:
    """A floating-point matmul with an optional bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self._weight, self._bias, "none", [], ""
        )
        return out


class OnednnInt8Matmul:
    """An int8 matmul, which rounds its float32 input in place."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._weight = torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.shape[1]])
        self._scales = scales
        self._zero_points = torch.zeros(len(weight), dtype=torch.int64)

    def __call__(self, x: Tensor) -> Tensor:
        # The cast truncates, so adding a half rounds. Going by int16 is the vectorised route.
        unsigned = x.add_(_ZERO_POINT + 0.5).to(torch.int16).to(torch.uint8)
        out: Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, _ZERO_POINT, self._weight, self._scales, self._zero_points,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return out
