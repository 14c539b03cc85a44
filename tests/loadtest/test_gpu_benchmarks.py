import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from shoal.kernels.interface import STRETCH
from shoal.loadtest.gpu.sparsity import SparseAttention
from support.attention import Scene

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


def test_sparse_attention_keeps_its_share_and_the_keys_that_match():
    def plan(batch, block_size, frequencies):
        sparse = SparseAttention(batch, block_size, frequencies, capability=90, density=0.25)
        sparse.rotate = lambda queries: queries
        return sparse

    scene = Scene((plan, torch.device("cpu")), [range(15 * STRETCH, 20 * STRETCH - 9)])
    scene.queries[..., 0] = 9
    scene.pages[scene.batch[0].blocks[28:32], :, 0, :, 0] = 9
    kept = scene.kernel.choose(scene.queries, scene.pages)
    assert kept[:, :, [0, 7]].all()
    assert kept.sum(2).tolist() == 6 * [[3, 3, 3, 4, 4]]  # and each row sees its own stretch
    assert not kept.triu(15).any()
