"""A GPU that cannot serve, and the verdicts that are kept for one that can."""

import pytest
import torch

from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.hardware.gpu import explaining_lack_of_memory, remembered
from shoal.services.infra.errors import ShoalError


def test_an_old_driver_is_named_in_one_line(monkeypatch):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 11040).\nMore"
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(
        ShoalError, match=r"^device: .*driver on your system is too old.*--device cpu$"
    ):
        open_device("cuda")


def test_a_gpu_from_before_ampere_is_refused(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda place: (7, 5))
    with pytest.raises(ShoalError, match=r"the GPU has compute capability 7\.5; use a GPU from"):
        open_device("cuda")


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_a_full_gpu_is_named_in_one_line_whichever_library_finds_it(error):
    with (
        pytest.raises(ShoalError, match=r"^too little memory: the GPU ran out; use less$"),
        explaining_lack_of_memory("use less"),
    ):
        raise error


def test_another_fault_is_not_taken_for_a_full_gpu():
    with pytest.raises(RuntimeError, match="illegal"), explaining_lack_of_memory("use less"):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_a_trial_runs_once_for_each_gpu_or_every_time_without_a_cache(tmp_path, monkeypatch):
    verdicts = iter("abcde")

    def ask(*questions):
        return [remembered(gpu, key, verdicts.__next__) for gpu, key in questions]

    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    assert ask(("H100", "x"), ("H100", "y"), ("L4", "x"), ("H100", "x")) == [*"abca"]
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "file"))
    assert ask(("H100", "x"), ("H100", "x")) == [*"de"]
