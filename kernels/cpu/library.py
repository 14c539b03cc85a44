"""Compiles the C++ in `native/` for this processor, once, and loads it."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import c_bool, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from shoal.kernels.cpu.memory import SlabAllocator

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
"""The values of `Type` in vectors.h."""

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_BF16 = (*_AVX512, "avx512_vnni", "avx512_bf16")
LEVELS = {
    "amx": (*_AVX512_BF16, "amx_tile", "amx_bf16", "amx_int8"),
    "avx512_bf16": _AVX512_BF16,
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
}
"""The instruction set levels, best first, each with the CPU flags that it needs."""

_SOURCES = Path(__file__).with_name("native")
_OPTIONS = "-std=c++17 -O2 -fPIC -shared -pthread -fvisibility=hidden -fno-strict-aliasing"
_BUILD_TIMEOUT_S = 600
_ROW_ARGUMENTS = (
    c_void_p,
    c_int,
    c_void_p,
    c_int64,
    c_void_p,
)  # batch, type, rows, row stride, pages
_SIGNATURES = {
    # The result's type, then the arguments'.
    "start_recording": (c_void_p,),
    "stop_recording": (None,),
    "discard": (None, c_void_p),
    "replay": (None, c_void_p),
    "is_permitted": (c_bool,),
    "use_threads": (None, c_int, c_int),
    "project": (None, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "rope_cos_sin": (None, c_void_p, c_int, c_void_p, c_int, c_void_p),
    "write_pages": (None, *_ROW_ARGUMENTS, c_int, c_int, c_int64),
    "attend": (None, *_ROW_ARGUMENTS, *[c_int] * 3, *[c_void_p] * 2, *[c_int] * 2, *[c_void_p] * 2),
    "peaks": (None, *_ROW_ARGUMENTS, c_int, c_int, c_int, c_void_p),
    "add_key_weights": (None, *_ROW_ARGUMENTS, c_int, c_int, c_void_p, c_int),
    "only_arithmetic": (c_int64, c_int),
    "only_reading": (None, c_void_p, c_int),
}


class BuildError(Exception):
    """The native kernels cannot be compiled or used on this machine."""


class Library:
    """The native kernels, compiled for one instruction set level and loaded with ctypes."""

    def __init__(self, level: str, folder: Path) -> None:
        """Builds the shared library in `folder`, unless it is already there."""
        self.level = level
        self.lanes = 16 if "avx512f" in LEVELS[level] else 8
        # Without VNNI, pairs of products are added in 16 bits, which larger weights could overflow.
        self.weight_limit = 127 if "avx512_vnni" in LEVELS[level] else 63
        self.weights = SlabAllocator()
        self.calls = ctypes.CDLL(str(_build_if_missing(level, folder)))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.calls, name)
            function.argtypes, function.restype = arguments, result
        if not self.calls.is_permitted():
            raise BuildError(f"Linux does not let this process use {level}")
        self._recorded: ContextVar[list[Tensor] | None] = ContextVar("recorded", default=None)

    def numbers_in_word(self, dtype: torch.dtype) -> int:
        """Returns how many values one multiply-add instruction takes from each 32-bit lane."""
        return 2 if dtype == torch.bfloat16 and "avx512_bf16" in LEVELS[self.level] else 1

    @contextmanager
    def recording(self) -> Iterator[tuple[int, list[Tensor]]]:
        """Records this thread's calls on a tape without running them.

        Yields the tape's address and the list of tensors that the calls point into.
        """
        tensors: list[Tensor] = []
        token = self._recorded.set(tensors)
        try:
            yield self.calls.start_recording(), tensors
        finally:
            self.calls.stop_recording()
            self._recorded.reset(token)

    def output(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Allocates a kernel's output. While recording it holds NaN, to expose early reads."""
        out = torch.empty(shape, dtype=dtype)
        return out if self._recorded.get() is None else out.fill_(torch.nan)

    def address(self, tensor: Tensor) -> int:
        """Returns a tensor's address for a call. While recording, the tape keeps it alive."""
        if (recorded := self._recorded.get()) is not None:
            recorded.append(tensor)
        return tensor.data_ptr()


def levels_for(flags: Collection[str]) -> list[str]:
    """Returns the levels that a processor with these flags can run, best first."""
    return [level for level, needs in LEVELS.items() if all(need in flags for need in needs)]


def _compiler_option(flag: str) -> str:
    return "-m" + flag.replace("amx_", "amx-").replace("_", "")


def _build_if_missing(level: str, folder: Path) -> Path:
    options = [*_OPTIONS.split(), *map(_compiler_option, LEVELS[level])]
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    # Machines that share the folder may have different C libraries.
    identity = f"{options} {platform.libc_ver()}".encode() + sources
    path = folder / f"kernels-{level}-{hashlib.sha256(identity).hexdigest()[:16]}.so"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "kernels.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # workers start together, and only one has to compile
        if not path.exists():
            _compile(options, path)
    return path


def _compile(options: list[str], path: Path) -> None:
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX is not a command: {error}") from error
    partial = path.with_suffix(".partial")
    command = [*compiler, *options, str(_SOURCES / "library.cpp"), "-o", str(partial)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_BUILD_TIMEOUT_S)
    except FileNotFoundError as error:
        raise BuildError(f"there is no C++ compiler named {compiler[0]}") from error
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"{compiler[0]} took over {_BUILD_TIMEOUT_S} s") from error
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise BuildError(f"{compiler[0]} failed: {errors[0] if errors else result.returncode}")
    partial.replace(path)
