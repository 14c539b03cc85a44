"""Finds which CPU kernels this processor can run, and caches which of them are fastest."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import tempfile
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import torch

from shoal.kernels.cpu.library import BuildError, Library, levels_for
from shoal.kernels.cpu.tuning import CpuTuning, measure
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import cache_folder, write_atomically

_TUNING_VERSION = 4
_CHOICE_VARIABLE = "SHOAL_CPU_KERNELS"
_TORCH = "torch"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NativeSupport:
    """The compiled CPU kernels, or the reason why torch's are used instead."""

    library: Library | None
    problem: str | None = None  # why there is no library, unless the user chose torch

    @property
    def name(self) -> str:
        return self.library.level if self.library else _TORCH


def native_kernels() -> NativeSupport:
    """Loads the best instruction set that processor and compiler support, unless one is named."""
    levels, wanted = levels_for(processor_flags()), os.environ.get(_CHOICE_VARIABLE)
    if wanted == _TORCH:
        return NativeSupport(None)
    if wanted and wanted not in levels:
        choices = ", ".join([*levels, _TORCH])
        raise ShoalError(f"{_CHOICE_VARIABLE} is {wanted!r}; this processor can run {choices}")
    native = NativeSupport(None, "they need Linux, and an x86 processor with AVX2")
    for level in [wanted] if wanted else levels:
        if (native := _load(level)).library is not None:
            break
    return native


@cache
def _load(level: str) -> NativeSupport:
    try:
        with contextlib.suppress(OSError):  # a read-only cache only means compiling again
            return NativeSupport(Library(level, cache_folder()))
        with tempfile.TemporaryDirectory() as folder:
            return NativeSupport(Library(level, Path(folder)))
    except (BuildError, OSError) as error:
        return NativeSupport(None, str(error))


def cpu_tuning() -> CpuTuning:
    """Returns the kernels' timings, measured once for each processor, torch and kernel choice."""
    native = native_kernels()
    kernels = _TUNING_VERSION, torch.__version__, native.name, native.problem is None
    identity = kernels, processor_flags(), processor_name()
    path = cache_folder() / f"cpu-{hashlib.sha256(str(identity).encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return CpuTuning(**json.loads(path.read_bytes()))
    if native.problem is not None:
        logger.warning(
            "Shoal's own CPU kernels are not available, so torch's are used, which are several "
            "times slower: %s",
            native.problem,
        )
    tuning = measure(native.library)
    with contextlib.suppress(ShoalError):  # a read-only cache only means measuring again
        write_atomically(path, json.dumps(asdict(tuning)).encode())
    return tuning


def processor_name() -> str:
    return _cpuinfo("model name") or platform.machine()


def processor_flags() -> list[str]:
    return _cpuinfo("flags").split()


def _cpuinfo(field: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(field):
                return line.partition(":")[2].strip()
    return ""
