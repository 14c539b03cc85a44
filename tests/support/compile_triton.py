"""Compiles each launch that the CUDA back end makes, without a GPU, and prints what it needs.

    [CAPABILITIES="80 90"] compile_triton.py [TYPE [HEADS KV_HEADS HEAD_DIM HIDDEN INTERMEDIATE]]

It needs a process of its own, since Triton cannot interpret and compile in one.
"""

import contextlib
import io
import json
import os
import re
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from shoal.kernels.interface import Norm, PackedProjection, Projection, SequenceSlice
from shoal.kernels.packed import PackedWeight
from shoal.kernels.reference.fp8 import FP8
from shoal.kernels.triton.backend import cuda_kernels
from shoal.kernels.triton.matmul import EightBitLinear
from shoal.kernels.triton.tuning import Tuner

EIGHT_B = 32, 8, 128, 4096, 14336


class AbsentGpu:
    """Enough of a driver for Triton to specialise and compile a launch just as it would for one."""

    capability = 0

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def launches(capability, dtype, heads, kv_heads, head_dim, hidden, intermediate):
    """Makes each kind of launch, and then yields its name."""
    kernels = cuda_kernels(capability)

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    rows = [SequenceSlice(range(20), [0, 1]), SequenceSlice([3], [2])]
    batch = kernels.plan_attention(rows, 16, empty(head_dim // 2, dtype=torch.float32))
    pages, queries = empty(4, 16, 2, kv_heads, head_dim), empty(21, heads, head_dim)
    kv = empty(21, 2, kv_heads, head_dim)
    batch.write(kv, pages)
    batch.attend(queries, pages)
    yield "dense"
    batch.attend(queries, pages, window=100)
    batch.peaks(queries, pages, window=100)
    yield "window"
    batch.attend(queries, pages, kept=empty(heads, 2, 1, dtype=torch.bool))
    yield "sparse"
    batch.peaks(queries, pages)
    batch.add_key_weights(queries, pages, empty(21, 20, dtype=torch.float32))
    yield "probe"
    if kernels.fp8_linear:
        batch.write(kv, pages.to(FP8))
        batch.attend(queries, pages.to(FP8), sinks=empty(heads, dtype=torch.float32))
        yield "fp8 cache and sinks"
    pool, ids = empty(4, pages[0].nbytes // 8, dtype=torch.int64), empty(2, dtype=torch.int64)
    kernels.scatter_pages(pool, ids, kernels.gather_pages(pool, ids))
    kernels.exponential_noise(ids, 128256)
    yield "other"

    up = Projection(empty(2 * intermediate, hidden), norm=Norm(empty(hidden), 1e-5), gated=True)
    down, x = Projection(empty(hidden, intermediate)), empty(21, hidden)
    for make, rows in ((kernels.linear, 21), (kernels.linear, 4096), (kernels.int8_linear, 4096)):
        experts = kernels.grouped(make)([Projection(empty(1536, 2048))] * 128)  # as Qwen3-30B-A3B
        experts(empty(rows, 2048), empty(129, dtype=torch.int64))
    yield "experts"
    for element, scale_type, zeros in (
        ("int4", torch.float16, empty(4096, 32, dtype=torch.uint8)),
        ("fp4", FP8, None),
    ):
        codes, scales = empty(4096, 2048, dtype=torch.uint8), empty(4096, 32, dtype=scale_type)
        weight = PackedWeight(element, codes, scales, empty(4096, dtype=torch.float32), zeros)
        if zeros is None:
            experts = kernels.packed_grouped_linear([PackedProjection(weight, dtype)] * 2)
            experts(empty(3, 4096), empty(3, dtype=torch.int64))
        else:
            kernels.packed_linear(PackedProjection(weight, dtype))(empty(21, 4096))
    yield "packed"
    linears = {"full": kernels.linear, "int8": kernels.int8_linear}
    if kernels.fp8_linear:
        linears["fp8"] = partial(EightBitLinear, dtype=FP8, tuner=Tuner(capability))
        experts = kernels.grouped_fp8_linear([Projection(empty(1536, 2048))] * 128)
        experts(empty(21, 2048), empty(129, dtype=torch.int64))
    for name, make in linears.items():
        make(down)(make(up)(x), x)
        yield name


def main(dtype="bfloat16", *shape):
    gpu, real_run, found = AbsentGpu(), JITFunction.run, []
    triton.runtime.driver.set_active(gpu)
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.disable_line_info = True

    def compile_only(kernel, *arguments, grid, warmup, **named):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            compiled = real_run(kernel, *arguments, grid=grid, warmup=True, **named)
        if log := printed.getvalue():  # or it has been compiled before
            needs = {
                "kernel": kernel.__name__,
                "shared_bytes": compiled.metadata.shared,
                "registers": int(re.search(r"Used (\d+) registers", log)[1]),
                "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
                "serialised": "serialized" in log,  # Hopper's products, which should overlap
            }
            found.append(needs)

    JITFunction.run = compile_only
    for gpu.capability in map(int, os.environ.get("CAPABILITIES", "80 90").split()):
        for use in launches(gpu.capability, getattr(torch, dtype), *map(int, shape or EIGHT_B)):
            for needs in found:
                print(json.dumps({"sm": gpu.capability, "use": use} | needs), flush=True)
            found.clear()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        main(*sys.argv[1:])
