"""scripts/check-gpu, rehearsed without a GPU."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("triton")

from shoal.loadtest.bench.gpu.bundle import pinned_packages
from shoal.loadtest.bench.gpu.isolation import isolated
from shoal.loadtest.bench.gpu.results import TARGETS, Failure, table

ROOT = Path(__file__).parents[3]
SCRIPT = ROOT / "scripts" / "check-gpu"
ABSENT = """
    aiohttp google grpc huggingface_hub matplotlib nixl psutil pydantic pytest ray redis
    safetensors tokenizers tqdm transformers yaml
"""


def rehearse(folder, *arguments, absent=""):
    run = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent.split()}));"
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", run, "--tiny", *arguments], **options)
    return done, json.loads((folder / "gpu-results.json").read_text())["parts"]


def test_with_only_torch_and_triton_just_the_parts_that_need_more_fail(tmp_path):
    parts = "checks", "targets", "kernels", "engine"
    done, results = rehearse(tmp_path, "--only", *parts, absent=ABSENT)
    assert done.returncode == 1
    assert "\nFailed: targets. " in done.stdout, done.stdout + done.stderr
    assert "ModuleNotFoundError" in results["targets"]["failures"][0]["cause"]
    assert results["checks"]["notes"] == ["ok peaks of one row", "ok gather and scatter"]
    assert len(results["kernels"]["figures"]) > 20

    exact, *shallow, decode = results["engine"]["figures"][-4:]
    assert (exact["name"], decode["name"]) == ("first token of 80, exact", "decode step, 2 x 32")
    assert "% of full peak" in exact["note"]
    assert "% of memory peak" in decode["note"]
    for figure in shallow:
        speedup = float(re.search(r"([\d.]+)x sooner", figure["note"])[1])
        assert speedup == pytest.approx(exact["value"] / figure["value"], abs=0.01)


@pytest.mark.long
def test_the_parts_that_start_a_service_pass_and_fill_the_table(tmp_path):
    done, _ = rehearse(tmp_path, "--only", "nixl", "grpc", "targets", "fidelity", "ranks")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = table(tmp_path / "gpu-results.json").splitlines()
    assert "rehearsal" in rows[0]
    assert [bool(re.search(r"\| [\d.]+ [\w ]+ \|$", row)) for row in rows[2:]] == [True] * len(
        TARGETS
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("ending", "limit_s", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 60, "its process died, with status -9"),
        (lambda: time.sleep(60), 1, "it did not end within 1 s"),
    ],
)
def test_a_part_that_dies_or_hangs_is_a_failure(ending, limit_s, cause):
    assert [*isolated("part", ending, limit_s)] == [Failure("part", cause)]


def test_a_bundle_has_what_the_service_needs_but_not_torch():
    names = {pin.partition("==")[0] for pin in pinned_packages(ROOT)}
    assert {"ray", "grpcio", "pydantic-core", "tokenizers"} <= names
    assert not {"torch", "sympy", "pytest"} & names


def test_the_docs_have_the_table_of_the_results_that_they_keep():
    kept = ROOT / "docs" / "gpu-results.json"
    assert table(kept if kept.exists() else None) in (ROOT / "docs" / "gpu.md").read_text()
