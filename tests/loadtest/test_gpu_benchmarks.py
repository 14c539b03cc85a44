import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-gpu"
ABSENT = """
    aiohttp google grpc huggingface_hub matplotlib nixl psutil pydantic pytest ray redis
    safetensors tokenizers tqdm transformers yaml
"""


def test_the_gpu_command_runs_with_only_torch_and_triton(tmp_path):
    run = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT.split()}));"
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", run, "--tiny"], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    for figure in ("of full peak  target: 50%", "sooner; target: 3x", "memory peak  target: 70%"):
        assert figure in done.stdout
