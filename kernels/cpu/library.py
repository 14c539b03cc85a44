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

from shoal.kernels.cpu.memory import Slabs

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
"""As in vectors.h."""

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
"""Best first, each with the processor's flags that it needs."""

_SOURCES = Path(__file__).with_name("native")
_OPTIONS = "-std=c++17 -O2 -fPIC -shared -pthread -fvisibility=hidden -fno-strict-aliasing"
_BUILD_TIMEOUT_S = 600
_ROWS = c_void_p, c_int, c_void_p, c_int64, c_void_p  # batch, type, rows, their step, pages
_SIGNATURES = {
    # The result's type, then the arguments'.
    "start_recording": (c_void_p,),
    "stop_recording": (None,),
    "discard": (None, c_void_p),
    "replay": (None, c_void_p),
    "is_permitted": (c_bool,),
    "use_threads": (None, c_int, c_int),
    "project": (None, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "turn": (None, c_void_p, c_int, c_void_p, c_int, c_void_p),
    "write_pages": (None, *_ROWS, c_int, c_int, c_int64),
    "attend": (None, *_ROWS, c_int, c_int, c_int, c_void_p, c_void_p, c_int, c_int, c_void_p),
    "peaks": (None, *_ROWS, c_int, c_int, c_int, c_void_p),
    "add_key_weights": (None, *_ROWS, c_int, c_int, c_void_p, c_int),
    "only_arithmetic": (c_int64, c_int),
    "only_reading": (None, c_void_p, c_int),
}


class BuildError(Exception):
    pass


class Library:
    def __init__(self, level: str, folder: Path) -> None:
        """Keeps what it builds in `folder`."""
        self.level = level
        self.lanes = 16 if "avx512f" in LEVELS[level] else 8
        # Without VNNI, pairs of products are added in 16 bits, which larger weights could overflow.
        self.weight_limit = 127 if "avx512_vnni" in LEVELS[level] else 63
        self.weights = Slabs()
        self.calls = ctypes.CDLL(str(_built(level, folder)))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.calls, name)
            function.argtypes, function.restype = arguments, result
        if not self.calls.is_permitted():
            raise BuildError(f"Linux does not let this process use {level}")
        self._recorded: ContextVar[list[Tensor] | None] = ContextVar("recorded", default=None)

    def numbers_in_word(self, dtype: torch.dtype) -> int:
        """How many one instruction multiplies and adds in each lane."""
        return 2 if dtype == torch.bfloat16 and "avx512_bf16" in LEVELS[self.level] else 1

    @contextmanager
    def recording(self) -> Iterator[tuple[int, list[Tensor]]]:
        """This thread's calls go on a tape, and are not made. Yields it, and their tensors."""
        tensors: list[Tensor] = []
        token = self._recorded.set(tensors)
        try:
            yield self.calls.start_recording(), tensors
        finally:
            self.calls.stop_recording()
            self._recorded.reset(token)

    def output(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """For a call to write. While recording it holds NaN, to show up whatever reads it then."""
        out = torch.empty(shape, dtype=dtype)
        return out if self._recorded.get() is None else out.fill_(torch.nan)

    def address(self, tensor: Tensor) -> int:
        """For a call. A tensor that gets on a tape is kept for as long as that."""
        if (recorded := self._recorded.get()) is not None:
            recorded.append(tensor)
        return tensor.data_ptr()


def levels_for(flags: Collection[str]) -> list[str]:
    """Those that a processor with these flags can run, best first."""
    return [level for level, needs in LEVELS.items() if all(need in flags for need in needs)]


def _option(flag: str) -> str:
    return "-m" + flag.replace("amx_", "amx-").replace("_", "")


def _built(level: str, folder: Path) -> Path:
    options = [*_OPTIONS.split(), *map(_option, LEVELS[level])]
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
        done = subprocess.run(command, capture_output=True, text=True, timeout=_BUILD_TIMEOUT_S)
    except FileNotFoundError as error:
        raise BuildError(f"there is no C++ compiler named {compiler[0]}") from error
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"{compiler[0]} took over {_BUILD_TIMEOUT_S} s") from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise BuildError(f"{compiler[0]} failed: {errors[0] if errors else done.returncode}")
    partial.replace(path)
