"""A GPU that cannot serve, and the verdicts that are kept for one that can."""

import pytest
import torch

from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.hardware.gpu import remembered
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


def test_a_trial_runs_once_for_each_gpu_or_every_time_without_a_cache(tmp_path, monkeypatch):
    verdicts = iter("abcde")

    def ask(*questions):
        return [remembered(gpu, key, verdicts.__next__) for gpu, key in questions]

    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    assert ask(("H100", "x"), ("H100", "y"), ("L4", "x"), ("H100", "x")) == [*"abca"]
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "file"))
    assert ask(("H100", "x"), ("H100", "x")) == [*"de"]
