"""The gated delta rule from `fla`, where that is installed. Never run on a GPU."""

import importlib
import logging
from functools import cache
from types import ModuleType

from torch import Tensor

from shoal.kernels.reference import delta as plain

logger = logging.getLogger(__name__)


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, strengths: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """See `DeltaRule`. The library's chunks are computed in 16 bits, so float32 goes without it."""
    library = _library()
    if library is None or values.itemsize > 2:
        return plain.delta_rule(queries, keys, values, decays, strengths, start)
    is_step = values.shape[1] == 1
    rule = library.fused_recurrent_gated_delta_rule if is_step else library.chunk_gated_delta_rule
    outputs, matrix = rule(
        *(x.contiguous() for x in (queries, keys, values)),
        g=decays.contiguous(),
        beta=strengths.contiguous(),
        initial_state=start,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return outputs, matrix


@cache
def _library() -> ModuleType | None:
    try:
        return importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError as error:
        logger.warning("recurrent layers will be slow without shoal[hybrid]: %s", error)
        return None
