"""Every kernel that a model of the real shape launches compiles for each card, within its shared memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 120])
def test_the_kernels_compile(arch):
    """In a process of its own, because the other tests have Triton interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_all", str(arch)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert int(result.stdout.split()[-2]) > 40
