"""Records a decode worker's CUDA graphs, on a device that has them."""

from collections.abc import Callable
from functools import partial

from shoal.services.engine.graphs import DecodeGraphs, GraphLimits, Repairs, Replay
from shoal.services.engine.model import Model
from shoal.services.recipes.seams import seams_at
from shoal.services.workers.common.setup import WorkerSetup

# A chunk is sized to fill the device many times over. One that is this much shorter still takes it
# longer than the host needs to launch the layers one by one.
_CHUNKS_PER_RECORDED_CHUNK = 8


def record_graphs(
    setup: WorkerSetup,
    answering: Model,
    full: Model,
    announce: Callable[[Replay], None] = lambda replay: None,
) -> DecodeGraphs:
    """Records this rank's graphs. `answering` is `full`, except under OverFill."""
    recipes = setup.profile.recipes.values()
    splits = {recipe.split for recipe in recipes if recipe.split and recipe.decode_repair}
    repairs = Repairs(full, splits, partial(seams_at, full)) if splits else None
    prompt_rows = setup.chunk_tokens // _CHUNKS_PER_RECORDED_CHUNK
    limits = GraphLimits(setup.max_batch, setup.context, prompt_rows, bool(setup.adapters))
    return DecodeGraphs(answering, limits, repairs, announce)
