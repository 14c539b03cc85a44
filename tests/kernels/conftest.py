import pytest

from shoal.kernels.cpu.library import LEVELS, Library, levels_for
from shoal.services.engine.hardware.cpu import processor_flags
from shoal.services.infra.files import cache_folder


@pytest.fixture(scope="session", params=[level for level in LEVELS if level != "avx512_vnni"])
def library(request, private_cache):
    """The native kernels at each level. The one left out has no code of its own."""
    runnable = levels_for(processor_flags())
    level = request.param
    if level == "avx512_bf16" and level not in runnable:
        level = "avx512_vnni"
    if level not in runnable:
        pytest.skip(f"this processor lacks {level}")
    built = Library(level, cache_folder())
    built.calls.use_threads(2, 1)
    yield built
    built.calls.use_threads(1, 0)
