"""Shared fixtures, the hypothesis profiles, and the rules for skipped and deselected tests."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from minigpt import GPT, GPTConfig, kernels
from minigpt.formats.repository import MAX_TIMEOUT_SECONDS
from minigpt.verify.self_test import perturb_weights

ROOT = Path(__file__).parent.parent
DESELECTED_BFLOAT16_COUNT = pytest.StashKey[int]()

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[
        HealthCheck.too_slow,
        HealthCheck.function_scoped_fixture,
        HealthCheck.differing_executors,
    ],
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=1000, derandomize=False
)
settings.load_profile("quick")  # by hand: pytest --hypothesis-profile=long


@pytest.fixture(scope="session")
def external_data_directory():
    """The directory with `corpora/` and `bpe-vectors/`. Setting it also allows hub downloads."""
    directory = os.environ.get("MINIGPT_TEST_DATA")
    if not directory:
        pytest.skip("needs external data or a download: set MINIGPT_TEST_DATA")
    return Path(directory).resolve()


@pytest.fixture(params=["numba", "numpy"])
def backend(request):
    with kernels.use_backend(request.param):
        yield request.param


@pytest.fixture
def restore_thread_count():
    thread_count = kernels.get_num_threads()
    yield
    kernels.set_num_threads(thread_count)


@pytest.fixture
def model():
    """A tiny GPT with odd sizes, and with no weight equal to 0 or 1."""
    config = GPTConfig(vocab_size=11, n_positions=6, n_layer=2, n_head=3, n_embd=21)
    return perturb_weights(GPT(config))


@pytest.fixture
def ids():
    """A batch that fills the context of `model`."""
    return np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 10]])


@pytest.fixture
def targets(ids):
    return np.roll(ids, -1, axis=1)


@pytest.fixture(scope="session")
def child_env():
    """The environment in which a child process imports this checkout."""
    return {**os.environ, "PYTHONPATH": str(ROOT)}


@pytest.fixture
def cli(tmp_path, child_env):
    """Run `minigpt ARGS` in `tmp_path`, and return the completed process."""

    def run_command(*args, env=None):
        return subprocess.run(
            [sys.executable, "-m", "minigpt", *map(str, args)],
            cwd=tmp_path,
            env=child_env | (env or {}),
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )

    return run_command


def pytest_configure(config):
    # transformers downloads too, and does not limit the timeout as minigpt does.
    if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > MAX_TIMEOUT_SECONDS:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_TIMEOUT_SECONDS)
    config.addinivalue_line("markers", "native_bfloat16: needs the AVX-512 BF16 instructions")
    config.addinivalue_line("markers", "posix: needs signals, terminals or files as in POSIX")


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that it counts only requested tests
def pytest_collection_modifyitems(config, items):
    """Without the instructions, a bfloat16 test would compare the NumPy kernel with itself."""
    if marked_items := [item for item in items if item.get_closest_marker("native_bfloat16")]:
        with kernels.use_backend("numba"):
            if not kernels.has_bfloat16():
                items[:] = [item for item in items if item not in marked_items]
                config.hook.pytest_deselected(items=marked_items)
                config.stash[DESELECTED_BFLOAT16_COUNT] = len(marked_items)


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(DESELECTED_BFLOAT16_COUNT, 0):
        message = f"{count} bfloat16 kernel tests deselected: this processor lacks AVX-512 BF16"
        terminalreporter.write_line(message, yellow=True)


def pytest_sessionfinish(session):
    """If the external data is available, a skipped test is a failure. Some run only on Linux."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    is_strict = sys.platform == "linux" and os.environ.get("MINIGPT_TEST_DATA")
    if is_strict and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nNo test may skip while MINIGPT_TEST_DATA is set.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
