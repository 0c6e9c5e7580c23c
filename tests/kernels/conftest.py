import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import minigpt


@pytest.fixture
def run_python(tmp_path, child_env):
    """Run a program in `tmp_path`, assert its exit code, and return the completed process."""

    def run_program(program, expected_code=0, **env):
        process = subprocess.run(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=child_env | {"MINIGPT_BACKEND": "numba", "NUMBA_CACHE_DIR": ""} | env,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert process.returncode == expected_code, process.stderr
        return process

    return run_program


@pytest.fixture
def package_copy(tmp_path):
    """A copy of minigpt with an empty kernel cache, which `run_python` imports."""
    source = Path(minigpt.__file__).parent
    return shutil.copytree(
        source, tmp_path / "minigpt", ignore=shutil.ignore_patterns("__pycache__")
    )
