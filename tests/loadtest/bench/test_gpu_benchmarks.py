import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[3] / "scripts" / "check-gpu"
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
    passed = re.findall(r"^ok (.*)", done.stdout, re.MULTILINE)
    assert passed[-3:] == ["the peaks", "timing the kernels", "timing the engine"]

    lines = re.findall(r"^(.*?) +([\d.]+) ms, (.*)", done.stdout, re.MULTILINE)
    assert len(lines) > 20
    assert all(float(ms) > 0 for _, ms, _ in lines)
    exact, *shallow, decode = lines[-4:]
    assert (exact[0], decode[0]) == ("first token of 80, exact", "decode step, 2 x 32")
    assert re.search(r"\d% of full peak  target: 50%", exact[2])
    assert re.search(r"\d% of memory peak  target: 70%", decode[2])
    for _, ms, rest in shallow:
        speedup = float(re.search(r"([\d.]+)x sooner", rest)[1])
        assert speedup == pytest.approx(float(exact[1]) / float(ms), abs=0.01)
