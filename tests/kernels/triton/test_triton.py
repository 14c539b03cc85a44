"""The CUDA kernels against their twins: under Triton's interpreter, unless there is a GPU."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from shoal.kernels.reference.fp8 import FP8
from shoal.kernels.triton import attention as launcher
from shoal.kernels.triton.matmul import EightBitLinear
from shoal.kernels.triton.tiling import tiling_for
from support import attention
from support.gpu import PLACE, triton_device
from support.gpu_checks import ATTENTION, ONLY_ON_A_GPU, OTHERS, check_projection

CHECKS = ATTENTION | OTHERS | (ONLY_ON_A_GPU if PLACE.type == "cuda" else {})
FEW_HEADS = {"heads": (2, 1), "dim": 16}


@pytest.mark.parametrize("name", CHECKS)
def test_matches_the_twin(name):
    CHECKS[name](triton_device())


@pytest.mark.parametrize(
    "name", ["a mixed batch", "an fp8 cache", *(n for n in OTHERS if n.endswith("and gate"))]
)
def test_matches_the_twin_in_bfloat16(name):
    CHECKS[name](triton_device(torch.bfloat16))


@pytest.mark.parametrize("block", [16, 24, 128])
def test_kept_sparse_blocks_are_found_in_pages_of_any_size(block, monkeypatch):
    monkeypatch.setattr(launcher, "_LISTED_AT_ONCE", 8)
    backend = triton_device().kernels.plan_attention, PLACE
    attention.check(backend, [range(630, 650)], density=0.5, block=block, **FEW_HEADS)


def test_keys_that_are_not_kept_or_have_left_the_window_are_not_even_read():
    scene = attention.Scene((triton_device().kernels.plan_attention, PLACE), [[500, 501]])
    kept = torch.ones(6, 1, 8, dtype=torch.bool, device=PLACE)
    kept[..., 2:5] = False
    expected = [
        scene.twin.attend(scene.queries, scene.pages, *how) for how in ((None, kept), (99,))
    ]
    scene.pages[scene.batch[0].blocks[8:20]] = torch.nan
    scene.assert_close(scene.kernel.attend(scene.queries, scene.pages, None, kept), expected[0])
    scene.assert_close(scene.kernel.attend(scene.queries, scene.pages, 99), expected[1])


def test_a_product_covers_every_tile_of_several_bands():
    tile = tiling_for(90).product
    small = type(tile)(16, 16, tile.warps, tile.stages)
    tuner = SimpleNamespace(product=lambda shape, trial: small)
    kernels = SimpleNamespace(fp8_linear=partial(EightBitLinear, dtype=FP8, tuner=tuner))
    device = SimpleNamespace(kernels=kernels, place=PLACE, dtype=triton_device().dtype)
    plain = {"norm": None, "bias": False, "gated": False, "residual": False}
    check_projection(device, "fp8_linear", 150, 32, 40, **plain)
