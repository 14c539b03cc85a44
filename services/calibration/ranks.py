"""Calibrates a model that is too large for one GPU, with a tensor-parallel process on each.

Every rank runs the whole calibration on its shard. All of them see the same logits, so they make
the same choices, and none has to lead.
"""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.multiprocessing.spawn import ProcessException, start_processes

from shoal.services.calibration.calibration import CalibrationRequest, calibrate, needed_bytes
from shoal.services.calibration.memory import USABLE_SHARE
from shoal.services.engine.hardware.device import Device, open_device
from shoal.services.engine.hardware.memory import gpu_memory_available
from shoal.services.engine.parallel.group import join_group
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.stages import Stage
from shoal.services.recipes.profile import Profile


@dataclass(frozen=True)
class CalibrationJob:
    """The arguments of `calibrate`, other than its device."""

    checkpoint: Checkpoint
    request: CalibrationRequest
    base: Profile
    folder: Path
    stage: Stage


def possible_ranks(spec: ModelSpec, most: int) -> list[int]:
    """Returns the tensor-parallel sizes, up to `most`, among which the model divides."""

    def divides(ranks: int) -> bool:
        try:
            part_of(spec, ranks)
        except ValueError:
            return False
        return True

    return [ranks for ranks in range(1, most + 1) if divides(ranks)]


def fewest_ranks(job: CalibrationJob, device: Device) -> int:
    """Returns the fewest of this machine's GPUs that hold the calibration, or else the most."""
    if device.place.type != "cuda":
        return 1
    spec, room = job.checkpoint.spec, USABLE_SHARE * gpu_memory_available(1)
    sizes = possible_ranks(spec, torch.cuda.device_count())
    needs = {
        n: needed_bytes(spec, n, device.dtype.itemsize, "cuda", job.request, job.base)
        for n in sizes
    }
    return next((ranks for ranks in sizes if needs[ranks] <= room), sizes[-1])


def calibrate_across(ranks: int, job: CalibrationJob, device: Device) -> Profile:
    """Calibrates on so many devices like this one. If any rank fails, the others are stopped."""
    if ranks == 1:
        return calibrate(job.checkpoint, device, job.request, job.base, job.folder, job.stage)
    try:
        part_of(job.checkpoint.spec, ranks)
    except ValueError as error:
        raise ShoalError(f"--tp: {error}") from error
    if device.place.type == "cuda" and ranks > (gpus := torch.cuda.device_count()):
        raise ShoalError(f"--tp: each of the {ranks} ranks needs a GPU, and there are {gpus}")
    threads = max(torch.get_num_threads() // ranks, 1)
    with tempfile.TemporaryDirectory() as name:
        # Files, since torch would pass the maps through shared memory, which pods have little of.
        (meeting := Path(name) / "job").write_bytes(pickle.dumps(job))
        arguments = ranks, meeting.parent, device.place.type, device.dtype_name, threads
        try:
            start_processes(_run_rank, arguments, ranks)
        except ProcessException as error:
            reasons = [path.read_text() for path in sorted(meeting.parent.glob("error *"))]
            last_line = str(error).strip().splitlines()[-1]
            raise ShoalError(reasons[0] if reasons else f"a rank failed: {last_line}") from error
        profile: Profile = pickle.loads((meeting.parent / "profile").read_bytes())
    return profile


def _run_rank(rank: int, ranks: int, meeting: Path, kind: str, dtype: str, threads: int) -> None:
    if kind == "cuda":  # as Ray would have it; joining the group brings its peers' GPUs into sight
        listed = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(ranks)))
        os.environ["CUDA_VISIBLE_DEVICES"] = listed.split(",")[rank]
    torch.set_num_threads(threads)
    job: CalibrationJob = pickle.loads((meeting / "job").read_bytes())
    try:
        group = join_group(meeting, rank, ranks, kind)
        device = replace(open_device(kind, dtype), group=group)
        stage = _unseen if rank else job.stage
        profile = calibrate(job.checkpoint, device, job.request, job.base, job.folder, stage)
    except ShoalError as error:
        (meeting / f"error {rank}").write_text(str(error))
        raise
    if rank == 0:
        (meeting / "profile").write_bytes(pickle.dumps(profile))


@contextmanager
def _unseen(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    yield lambda amount: None
