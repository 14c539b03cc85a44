import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SHARED_KIB = {80: 99, 90: 227}  # sm_80's tiles also serve sm_86 and sm_89, which have the least


def test_every_kernel_compiles_within_shared_memory_and_without_spills():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-P", ROOT / "tests" / "support" / "compile_triton.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in (ROOT / "kernels" / "triton").glob("*.py"))
    launched = set(re.findall(r"^ +(\w+)\[.*\]\(", sources, re.MULTILINE))
    for capability, most_kib in SHARED_KIB.items():
        own = [needs for needs in compiled if needs["sm"] == capability]
        assert {needs["kernel"] for needs in own} == launched
        assert [needs for needs in own if needs["shared_bytes"] > most_kib * 1024] == []
        assert [needs for needs in own if needs["spilled_bytes"] or needs["serialised"]] == []
