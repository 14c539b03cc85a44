"""Choosing, building and measuring the kernels for this processor."""

import os

import pytest

from shoal.kernels.cpu.library import levels_for
from shoal.kernels.cpu.torch_attention import TorchAttention
from shoal.services.engine.hardware import cpu
from shoal.services.engine.hardware.device import open_device
from shoal.services.infra.errors import ShoalError
from support.models import TOKENS, continue_greedily, load_engine


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """Nothing has been built or measured."""
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu, "_load", cpu._load.__wrapped__)


def test_the_best_level_is_one_whose_every_flag_is_there():
    zen_3 = ["avx2", "fma", "f16c"]
    assert levels_for(zen_3) == ["avx2"]
    assert levels_for([*zen_3, "avx512f", "avx512_bf16"]) == ["avx2"]
    skylake = [*zen_3, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
    assert levels_for(skylake) == ["avx512", "avx2"]
    assert levels_for(["asimd", "fp"]) == []


def test_without_a_compiler_torch_serves_and_that_is_said_once(
    new_machine, monkeypatch, caplog, tiny, expected
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    device = open_device("cpu", "float32")
    assert open_device("cpu").kernels.plan_attention is TorchAttention
    (said,) = [record.getMessage() for record in caplog.records]
    assert "no C++ compiler named no-such-compiler" in said
    assert continue_greedily(load_engine(tiny, device)[1], TOKENS[:1], 8) == expected(TOKENS[:1])


def test_a_failing_compiler_and_another_architecture_are_named(new_machine, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo fatal error: no immintrin.h >&2; exit 1'")
    assert cpu.native_kernels().problem == "sh failed: fatal error: no immintrin.h"
    monkeypatch.setenv("CXX", '"c++')
    assert "CXX is not a command" in cpu.native_kernels().problem
    monkeypatch.setattr(cpu, "processor_flags", list)
    assert "x86" in cpu.native_kernels().problem


def test_a_compiler_that_lacks_a_level_builds_a_lower_one(new_machine, monkeypatch):
    refusing = """sh -c 'case "$*" in *avx512*) exit 1;; esac; exec "$0" "$@"'"""
    monkeypatch.setenv("CXX", f"{refusing} {os.environ['CXX']}")
    assert cpu.native_kernels().name == "avx2"


def test_the_kernels_can_be_chosen(monkeypatch):
    monkeypatch.setenv("SHOAL_CPU_KERNELS", "torch")
    assert cpu.native_kernels() == cpu.NativeSupport(None, None)
    monkeypatch.setenv("SHOAL_CPU_KERNELS", "neon")
    with pytest.raises(ShoalError, match=r"SHOAL_CPU_KERNELS is 'neon'; .* can run .*torch"):
        cpu.native_kernels()


def test_the_measurement_is_kept_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    assert cpu.native_kernels().library is not None
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    first = cpu.cpu_tuning()
    assert cpu.cpu_tuning() == first
    next(tmp_path.iterdir()).write_text("{")
    assert cpu.cpu_tuning().weight_limits == first.weight_limits
