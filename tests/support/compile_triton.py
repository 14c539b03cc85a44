"""Compiles for sm_90 each launch that the CUDA back end makes, and prints its shared memory.

It needs a process of its own, since Triton cannot interpret and compile in one.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from shoal.kernels.interface import Rows
from shoal.kernels.triton.backend import TritonAttention

shared_bytes = {}


def compile_in_place_of_launch(kernel, *arguments, grid, warmup, **named):
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr}
    signature = {
        name: "constexpr" if name in constants else mangle_type(given[name])
        for name in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if name not in constants
    }
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]
    shared_bytes[kernel.__name__] = compiled.metadata.shared


JITFunction.run = compile_in_place_of_launch
dtype = getattr(torch, sys.argv[1])
heads, kv_heads, head_dim = map(int, sys.argv[2:])
pages = torch.zeros(4, 16, 2, kv_heads, head_dim, dtype=dtype)
attention = TritonAttention(
    [Rows(range(20), [0, 1]), Rows([3], [2])], 16, torch.ones(head_dim // 2)
)
attention.write(torch.zeros(21, 2, kv_heads, head_dim, dtype=dtype), pages)
attention.attend(torch.zeros(21, heads, head_dim, dtype=dtype), pages)
print(json.dumps(shared_bytes))
