"""Other libraries' dense causal attention, behind one signature. None of it has run on a GPU.

Each is given one sequence's keys and values gathered from their pages. That costs a long chunk
about a hundredth of its attention, and asks nothing of a library's own paging.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

_CUDNN_ROWS = 1024  # it compiles a plan for each shape, so it is given only this times a power of 2


@dataclass(frozen=True)
class AttentionLibrary:
    """Attends with queries [rows, heads, dim] that are the last of keys [keys, kv_heads, dim]."""

    name: str  # with its version
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    accepts: Callable[[int, int], bool] = lambda rows, keys: True


def installed_libraries() -> list[AttentionLibrary]:
    """Returns those that torch brings, and the others that can be imported."""
    cudnn = partial(attend_in_pieces, _cudnn)
    libraries = [
        AttentionLibrary("torch's FlashAttention 2", _torch_flash),
        AttentionLibrary("cuDNN", cudnn, _suits_cudnn),
    ]
    for module_name, function, adapt in (
        ("flash_attn_interface", "flash_attn_func", _flash_attention),
        ("flash_attn.cute", "flash_attn_func", _flash_attention),
        ("flashinfer", "single_prefill_with_kv_cache", partial),
    ):
        try:
            module = importlib.import_module(module_name)
            attend = adapt(getattr(module, function), causal=True)
        except Exception:  # a build for another torch or CUDA fails in many ways
            continue
        name = f"{module_name} {getattr(module, '__version__', '')}".strip()
        libraries.append(AttentionLibrary(name, attend))
    return libraries


def attend_in_pieces(
    attend: Callable[[Tensor, Tensor, Tensor, bool], Sequence[Tensor]],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Attends to the rows' own keys, then to earlier ones in pieces whose sizes are powers of 2.

    `attend` takes tensors with the heads first, and whether it is causal. It returns the output
    and the log-sum-exp, by which the pieces are merged.
    """

    def piece(start: int, stop: int, is_causal: bool) -> tuple[Tensor, Tensor]:
        parts = map(_heads_first, (queries, keys[start:stop], values[start:stop]))
        out, lse, *_ = attend(next(parts), next(parts), next(parts), is_causal)
        return out[0], lse.reshape(queries.shape[1], -1, 1)

    stop = len(keys) - len(queries)
    out, lse = piece(stop, len(keys), True)
    while stop:
        start = stop & (stop - 1)
        more, more_lse = piece(start, stop, False)
        out.lerp_(more, torch.sigmoid(more_lse - lse).to(out.dtype))
        lse, stop = lse.logaddexp(more_lse), start
    return out.transpose(0, 1)


def _suits_cudnn(rows: int, keys: int) -> bool:
    return rows >= _CUDNN_ROWS and rows.bit_count() == 1 and keys % _CUDNN_ROWS == 0


def _cudnn(queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> Sequence[Tensor]:
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    outputs: Sequence[Tensor] = attend(queries, keys, values, None, True, 0.0, is_causal)
    return outputs


def _torch_flash(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Unlike `scaled_dot_product_attention`, this lines the last row up with the last key."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention
    out: Tensor = attend(*map(_heads_first, (queries, keys, values)), 0.0, True)[0]
    return out[0].transpose(0, 1)


def _flash_attention(
    function: Callable[..., Tensor | Sequence[Tensor]], causal: bool
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Adapts FlashAttention 3 or 4, which take a batch, and may return the log-sum-exp too."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out = function(queries[None], keys[None], values[None], causal=causal)
        return (out if isinstance(out, Tensor) else out[0])[0]

    return attend


def _heads_first(rows: Tensor) -> Tensor:
    return rows[None].transpose(1, 2)
