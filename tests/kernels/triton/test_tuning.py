"""The trials that choose tiles and libraries, and the libraries' adapters."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

pytest.importorskip("triton")

from shoal.kernels.interface import Projection
from shoal.kernels.triton import attention as launcher
from shoal.kernels.triton import libraries, matmul, tiling, tuning
from shoal.kernels.triton.backend import cuda_kernels
from shoal.kernels.triton.libraries import AttentionLibrary, attend_in_pieces
from shoal.kernels.triton.tiling import ALTERNATIVES
from support import attention
from support.gpu import PLACE, triton_device

ONE_HEAD = {"heads": (1, 1), "dim": 16}


def causal(queries, keys, values):
    """Attends as the libraries' documentation says, with the last row at the last key."""
    mask = queries.new_ones(len(queries), len(keys)).tril(len(keys) - len(queries)).bool()
    heads_first = (x.transpose(0, 1) for x in (queries, keys, values))
    return scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)


@pytest.fixture
def verdicts(monkeypatch):
    """Makes trials small. Each candidate that is timed seems faster than the one before."""
    triton_device()
    times_s = iter(0.5**step for step in range(99))
    monkeypatch.setattr(tuning, "_best_s", lambda run: next(times_s))
    monkeypatch.setattr(tuning, "_TRIAL_CHUNK", range(20, 27))
    monkeypatch.setattr(tuning, "_TRIAL_STREAMS", 1)
    monkeypatch.setattr(tuning, "_TRIAL_CONTEXT", 20)
    monkeypatch.setattr(matmul, "_TRIAL_ROWS", 2)
    monkeypatch.setattr(launcher, "_FEWEST_LIBRARY_ROWS", 5)
    return {}


def tuned_kernels(verdicts):
    return cuda_kernels(90, lambda key, race: verdicts.get(key) or verdicts.setdefault(key, race()))


def test_the_fastest_correct_library_serves_long_dense_chunks(verdicts, monkeypatch):
    calls = []

    def noted(*tensors):
        calls.append(len(tensors[0]))
        return causal(*tensors)

    offered = [
        AttentionLibrary("slower", causal),
        AttentionLibrary("faster", noted, lambda rows, keys: rows != 8),
        AttentionLibrary("wrong", lambda *tensors: causal(*tensors).roll(1, 0)),
        AttentionLibrary("broken", lambda *tensors: 1 / 0),
    ]
    monkeypatch.setattr(tuning, "installed_libraries", lambda: offered)
    attention.check((tuned_kernels(verdicts).plan_attention, PLACE), [[0]], **ONE_HEAD)
    tiles = [str(ALTERNATIVES[kernel][-1]) for kernel in ("dense", "sparse", "decode")]
    assert [*verdicts.values()] == [*tiles, "faster"]

    calls.clear()  # another worker finds the verdicts, and runs no trial
    check = partial(attention.check, (tuned_kernels(verdicts).plan_attention, PLACE), **ONE_HEAD)
    check([range(2), range(30, 36), [3], range(0, 12, 2), range(8)])
    check([range(3, 9)], window=2)
    assert calls == [6]


@pytest.mark.parametrize(("dtype", "trials"), [(torch.bfloat16, 4), (torch.float32, 0)])
def test_a_gpu_tries_other_tiles_for_attention_only_in_16_bits(monkeypatch, dtype, trials):
    keys = []

    def first_candidate(key, race):
        keys.append(key)
        return key.partition(" among ")[2].partition(",")[0]

    monkeypatch.setattr(tiling, "knobs", SimpleNamespace(runtime=SimpleNamespace(interpret=False)))
    queries, pages = torch.empty(1, 2, 64, dtype=dtype), torch.empty(1, 16, 2, 1, 64, dtype=dtype)
    tuning.Tuner(90, first_candidate).attention(queries, pages)
    assert len(keys) == trials


def test_a_matmul_is_tuned_once_for_each_shape(verdicts):
    kernels = tuned_kernels(verdicts)
    for outputs in (16, 16, 32):
        kernels.int8_linear(Projection(torch.randn(outputs, 64, device=PLACE)))
    assert [*verdicts.values()] == [str(ALTERNATIVES["product"][-1])] * 2


@pytest.mark.parametrize("keys", [4, 12, 32])
def test_attention_in_pieces_of_few_sizes_is_causal_attention(keys):
    queries, (all_keys, values), sizes = torch.randn(4, 6, 16), torch.randn(2, keys, 2, 16), []

    def attend(queries, keys, values, is_causal):
        sizes.append(keys.shape[2])
        wide = (x.repeat_interleave(3, 1) for x in (keys, values))
        return torch._scaled_dot_product_flash_attention_for_cpu(queries, *wide, 0, is_causal)

    out = attend_in_pieces(attend, queries, all_keys, values)
    torch.testing.assert_close(out, causal(queries, all_keys, values))
    assert sizes == {4: [4], 12: [4, 8], 32: [4, 4, 8, 16]}[keys]


def test_each_library_is_called_as_its_signature_asks(monkeypatch):
    """Torch's own operators take meta tensors. Stand-ins follow the others' documentation."""

    def batched(q, k, v, *, causal):
        assert (q.dim(), causal) == (4, True)
        return q

    def single(q, k, v, *, causal):
        assert (q.dim(), causal) == (3, True)
        return q

    for name, module in {
        "flash_attn_interface": SimpleNamespace(flash_attn_func=batched),
        "flash_attn.cute": SimpleNamespace(
            flash_attn_func=lambda *x, **y: (batched(*x, **y), None)
        ),
        "flashinfer": SimpleNamespace(single_prefill_with_kv_cache=single),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    queries, kv = empty(1024, 8, 64), empty(4096, 2, 2, 64)
    found = libraries.installed_libraries()
    assert [one.attend(queries, *kv.unbind(1)).shape for one in found] == [queries.shape] * 5
