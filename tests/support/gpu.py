"""The CUDA kernels, on the GPU if there is one, and otherwise under Triton's interpreter."""

from dataclasses import replace
from functools import cache

import torch
import triton
import triton.language as tl

from shoal.kernels.triton.backend import capability_of, cuda_kernels
from shoal.services.engine.hardware.device import Device

PLACE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")


def triton_device(dtype=torch.float32):
    if PLACE.type == "cpu":
        _mend_interpreter()
        _hasten_interpreter()
    return Device(PLACE, dtype, cuda_kernels(capability_of(PLACE)))


@cache
def _mend_interpreter():
    """As it comes it rounds to bfloat16 and fp8 wrongly, and multiplies bfloat16's bits."""
    from triton.runtime import interpreter

    types = {
        tl.float32: (torch.float32, torch.uint32),
        tl.float16: (torch.float16, torch.uint16),
        tl.bfloat16: (torch.bfloat16, torch.uint16),
        tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    }

    def convert(numbers, source, target, rounding):
        floats = torch.tensor(numbers.copy()).view(types[source][0])
        return floats.to(types[target][0]).view(types[target][1]).numpy()

    def widened(handle):
        if handle.dtype.scalar not in (tl.float16, tl.bfloat16, tl.float8e4nv):
            return handle
        numbers = convert(handle.data, handle.dtype.scalar, tl.float32, None).view("float32")
        return interpreter.TensorHandle(numbers, tl.float32)

    builder = interpreter.InterpreterBuilder
    real_dot, real_cast = builder.create_dot, builder.cast_impl

    def cast(self, handle, target):
        if target.scalar == tl.bfloat16 and handle.dtype.scalar.is_int():
            handle = real_cast(self, handle, tl.float32)
        return real_cast(self, handle, target)

    def dot(self, a, b, *rest):
        return real_dot(self, widened(a), widened(b), *rest)

    interpreter._convert_float = convert
    builder.create_dot, builder.cast_impl = dot, cast


@cache
def _hasten_interpreter():
    """Spares it overflow checks that it never reads, and patching its language at every call."""
    from triton.runtime import interpreter

    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    builder.options = replace(builder.options, sanitize_overflow=False)
    real_run, real_call, patched = function.run, function.__call__, set()

    def run(kernel, *arguments, **named):
        patched.clear()
        return real_run(kernel, *arguments, **named)

    def call(inner, *arguments, **named):
        if inner.fn.__module__ in patched:
            return inner.rewrite()(*arguments, **named)
        patched.add(inner.fn.__module__)
        return real_call(inner, *arguments, **named)

    function.run, function.__call__ = run, call
