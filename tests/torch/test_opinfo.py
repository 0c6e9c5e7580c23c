"""PyTorch's own operator samples. `opinfo.py` runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_opinfo_samples_match_or_raise(child_env):
    command = [sys.executable, "-m", "tests.torch.opinfo"]
    process = subprocess.run(command, cwd=ROOT, env=child_env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    summary = re.search(r"(\d+) ops, (\d+) samples: (\d+) match", process.stdout)
    op_count, sample_count, match_count = map(int, summary.groups())
    assert op_count >= 170
    assert match_count >= 0.95 * sample_count
