"""The gated delta rule from `fla`, where that is installed. It has never run on a GPU."""

import importlib
import logging
from functools import cache
from types import ModuleType

from torch import Tensor

from shoal.kernels.reference import delta as reference

logger = logging.getLogger(__name__)


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, strengths: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """Implements `DeltaRule`. The library computes in 16 bits, so float32 takes the reference."""
    library = _library()
    if library is None or values.itemsize > 2:
        return reference.delta_rule(queries, keys, values, decays, strengths, start)
    is_decode = values.shape[1] == 1
    rule = library.fused_recurrent_gated_delta_rule if is_decode else library.chunk_gated_delta_rule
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
