"""Keeps a prompt's seams beside its blocks, so that decode can repair a filled row from them.

A seam is a token's hidden state at the split. Seams lie in the cache's first spare pages, shaped as
the keys and values of further layers. So they are handed off as any page is, and each rank of a
worker holds the shard of every seam that goes with its key-value heads.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import SequenceSlice, slots_of
from shoal.kernels.upload import upload
from shoal.services.engine.model import Model
from shoal.services.engine.spec import ModelSpec
from shoal.services.recipes.checking import Repair


def seam_pages(spec: ModelSpec, ranks: int = 1, compression: int = 1) -> int:
    """Returns how many pages a block's seams take. `spec` describes one rank's shard.

    Seams keep the model's dtype in a cache that has `compression` numbers in the room of one.
    """
    shards = max(ranks // spec.kv_replicas, 1)
    return -(-spec.hidden * compression // (shards * spec.kv_width))


def write_seams(model: Model, rows: SequenceSlice, seams: Tensor) -> None:
    """Stores this rank's shard of seams [rows, hidden]."""
    pages, (own, count) = _seam_storage(model), _shard(model)
    padding = len(pages) * 2 * count * pages.shape[3] - model.spec.hidden
    shards = pad(seams, (0, padding)).view(len(seams), len(pages), 2, count, -1)
    pages.index_copy_(1, _slots(model, [rows]), shards[:, :, :, own].transpose(0, 1))


def read_seams(model: Model, batch: Sequence[SequenceSlice]) -> Tensor:
    """Returns whole seams [rows, hidden], on every rank."""
    return seams_at(model, _slots(model, batch))


def seams_at(model: Model, slots: Tensor) -> Tensor:
    """Does the same for slots that are already on the device."""
    group, (own, count) = model.device.group, _shard(model)
    local = _seam_storage(model).index_select(1, slots).transpose(0, 1)
    shards = local.new_zeros(*local.shape[:3], count, local.shape[3])
    if group.rank % model.spec.kv_replicas == 0:
        shards[:, :, :, own] = local
    return group.all_reduce(shards).flatten(1)[:, : model.spec.hidden].contiguous()


@torch.inference_mode()
def run_repairs(model: Model, repairs: Sequence[Repair]) -> None:
    """Runs filled rows through the upper layers. Repairs of one split go in one batch."""
    if copies := [copy for repair in repairs for copy in repair.copies]:
        model.cache.copy_blocks(*zip(*copies, strict=True))
    for split, batch in by_split(repairs).items():
        upper = range(split, model.spec.layers)
        model.run(read_seams(model, batch), model.plan(batch), upper, cache_only=True)


def by_split(repairs: Sequence[Repair]) -> dict[int, list[SequenceSlice]]:
    """Returns the rows to repair from each split."""
    batches: dict[int, list[SequenceSlice]] = {}
    for repair in repairs:
        if repair.positions:
            batches.setdefault(repair.split, []).append(
                SequenceSlice(repair.positions, repair.blocks)
            )
    return batches


def _shard(model: Model) -> tuple[int, int]:
    """Returns the index of this rank's shard of a seam, and the number of shards."""
    group, replicas = model.device.group, model.spec.kv_replicas
    return group.rank // replicas, group.size // replicas


def _seam_storage(model: Model) -> Tensor:
    """Returns a view [pages, slots, 2, width], whose last axis spans this rank's heads."""
    device = model.device
    count = seam_pages(model.spec, device.group.size, device.cache_compression)
    return model.cache.spare[:count].flatten(4).flatten(1, 2).view(device.dtype)


def _slots(model: Model, batch: Sequence[SequenceSlice]) -> Tensor:
    return upload(slots_of(batch, model.cache.block_size), model.device.place)
