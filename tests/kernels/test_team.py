import platform
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the native kernels are for x86")
def test_a_borrowed_thread_with_no_core_holds_nobody_up(tmp_path):
    native, program = HERE.parents[1] / "kernels" / "cpu" / "native", tmp_path / "stalled"
    build = "c++", "-std=c++17", "-pthread", f"-I{native}", HERE / "stalled_thread.cpp"
    subprocess.run([*build, "-o", program], check=True)
    assert subprocess.run([program], timeout=300).returncode == 0
