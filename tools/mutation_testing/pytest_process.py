"""Runs pytest in a child process, on a copy of the checkout, until the first failure."""

import io
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from hypothesis import Phase, settings

# The fork server imports these once, since that takes longer than most runs do.
PRELOADED_MODULES = [
    __name__,
    "numba",
    "scipy.special",
    "torch",
    "torch._dynamo",
    "torch.fx.experimental.symbolic_shapes",
]


def find_first_failure(checkout: Path, pytest_args: Sequence[str]) -> str | None:
    """Return the node id of the first selected test that fails, or None."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(_run_pytest, checkout, pytest_args).result()


class _FailureRecorder:
    """A pytest plugin."""

    failed_node_id: str | None = None

    def pytest_sessionstart(self) -> None:
        """Disable shrinking, since any failing example kills the mutation."""
        settings.register_profile("mutation", settings(), phases=[Phase.explicit, Phase.generate])
        settings.load_profile("mutation")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failed_node_id = report.nodeid


def _run_pytest(checkout: Path, pytest_args: Sequence[str]) -> str | None:
    os.chdir(checkout)  # pytest then puts the copy first on sys.path
    recorder = _FailureRecorder()
    with redirect_stdout(io.StringIO()) as output:
        exit_code = pytest.main(["--exitfirst", "--tb=line", *pytest_args], [recorder])
    if exit_code != pytest.ExitCode.OK and not recorder.failed_node_id:  # such as a syntax error
        raise RuntimeError(f"pytest could not run {pytest_args}:\n{output.getvalue()}")
    return recorder.failed_node_id
