"""Keeps a prompt's seams beside its blocks, so that decode can repair a filled row from them.

They lie in the cache's first spare pages, shaped as the keys and values of further layers. So they
are handed off as any page is, and each rank of a worker holds a share of every seam.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import SequenceSlice, slots_of
from shoal.kernels.upload import upload
from shoal.services.engine.model import Model
from shoal.services.engine.spec import ModelSpec
from shoal.services.recipes.checking import Repair


def seam_pages(spec: ModelSpec, ranks: int = 1) -> int:
    """Returns the pages that a block's seams take. `spec` is of one rank's part, among so many."""
    return -(-spec.hidden // (ranks * spec.kv_width))


def write_seams(model: Model, rows: SequenceSlice, seams: Tensor) -> None:
    """Stores this rank's share of seams [rows, hidden]."""
    pages, group = _stored(model), model.device.group
    padding = len(pages) * group.size * model.spec.kv_width - model.spec.hidden
    shares = pad(seams, (0, padding)).view(len(seams), len(pages), 2, group.size, -1)
    pages.index_copy_(1, _slots(model, [rows]), shares[:, :, :, group.rank].transpose(0, 1))


def read_seams(model: Model, batch: Sequence[SequenceSlice]) -> Tensor:
    """Returns whole seams [rows, hidden], on every rank."""
    group = model.device.group
    own = _stored(model).index_select(1, _slots(model, batch)).transpose(0, 1)
    shares = own.new_zeros(*own.shape[:3], group.size, own.shape[3])
    shares[:, :, :, group.rank] = own
    return group.all_reduce(shares).flatten(1)[:, : model.spec.hidden].contiguous()


@torch.inference_mode()
def run_repairs(model: Model, repairs: Sequence[Repair]) -> None:
    """Runs filled rows through the upper layers. Repairs of one split go in one batch."""
    if copies := [copy for repair in repairs for copy in repair.copies]:
        model.cache.copy_blocks(*zip(*copies, strict=True))
    by_split = attrgetter("split")
    for split, alike in groupby(sorted(repairs, key=by_split), by_split):
        batch = [SequenceSlice(repair.positions, repair.blocks) for repair in alike]
        upper = range(split, model.spec.layers)
        model.run(read_seams(model, batch), model.plan(batch), upper, cache_only=True)


def _stored(model: Model) -> Tensor:
    """A view [pages, slots, 2, numbers], where the last axis has this rank's heads."""
    count = seam_pages(model.spec, model.device.group.size)
    return model.cache.spare[:count].flatten(4).flatten(1, 2)


def _slots(model: Model, batch: Sequence[SequenceSlice]) -> Tensor:
    return upload(slots_of(batch, model.cache.block_size), model.device.place)
