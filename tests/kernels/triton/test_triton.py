"""The CUDA kernels against their twins: under Triton's interpreter, unless there is a GPU."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.reference.attention import ReferenceAttention
from shoal.kernels.triton import attention as launcher
from shoal.kernels.triton import flash_attention
from shoal.kernels.triton.matmul import FP8, EightBitLinear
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
    "name", ["a mixed batch", "an 8-bit cache", *(n for n in OTHERS if n.endswith("and gate"))]
)
def test_matches_the_twin_in_bfloat16(name):
    CHECKS[name](triton_device(torch.bfloat16))


@pytest.mark.parametrize("block", [16, 24, 128])
def test_kept_stretches_are_found_in_blocks_of_any_size(block, monkeypatch):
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
    kernels = SimpleNamespace(fp8_linear=partial(EightBitLinear, dtype=FP8, tile=small))
    device = SimpleNamespace(kernels=kernels, place=PLACE, dtype=triton_device().dtype)
    plain = {"norm": None, "bias": False, "gated": False, "residual": False}
    check_projection(device, "fp8_linear", 150, 32, 40, **plain)


class StandInLibrary:
    """`flash_attn_with_kvcache` as its documentation describes it."""

    def __init__(self, flaw):
        self.flaw, self.calls = flaw, 0

    def __call__(self, q, k, v, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, causal):
        self.calls += 1
        if self.flaw == "raises":
            raise RuntimeError("no kernel image is available")
        counts, ends = cu_seqlens_q.diff().tolist(), cache_seqlens.tolist()
        assert (causal, max_seqlen_q) == (True, max(counts))
        batch = [
            SequenceSlice(range(end - count, end), table)
            for count, end, table in zip(counts, ends, page_table.tolist(), strict=True)
        ]
        unturned = ReferenceAttention(batch, k.shape[1], q.new_zeros(q.shape[2] // 2))
        out = unturned.attend(q, torch.stack([k, v], dim=2))
        return out.roll(1, 0) if self.flaw == "is wrong" else out


@pytest.mark.parametrize("flaw", [None, "raises", "is wrong", "is slower"])
def test_flash_attention_is_used_only_if_it_agrees_and_is_faster(flaw, monkeypatch):
    library = StandInLibrary(flaw)
    module = SimpleNamespace(flash_attn_with_kvcache=library)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    monkeypatch.setattr(flash_attention, "_TRIAL_POSITIONS", range(20, 27))

    def best_s(attend):
        calls = library.calls
        attend()
        return 2 if (library.calls > calls) == (flaw == "is slower") else 1

    monkeypatch.setattr(flash_attention, "_best_s", best_s)
    backend = triton_device().kernels.plan_attention, PLACE
    attention.check(backend, [range(3, 9)], **FEW_HEADS)
    tried = library.calls
    attention.check(backend, [range(30, 35), [3]], **FEW_HEADS)
    attention.check(backend, [[3, 9]], **FEW_HEADS)
    attention.check(backend, [range(3, 9)], window=2, **FEW_HEADS)
    assert library.calls - tried == (flaw is None)
