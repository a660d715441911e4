import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the simulated device needs Linux")
def test_on_simulated_mps(request, capsys):
    stack = request.config.getoption("--stack")
    command = [sys.executable, "-m", "pytest", "-q", "--simulated", *(["--stack", stack] if stack else [])]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
    with capsys.disabled():
        print(f"\non simulated mps: {done.stdout.splitlines()[-1]}")
