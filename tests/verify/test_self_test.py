"""`minigpt check` passes here, and each of its checks can fail."""

import pytest

from minigpt import kernels, verify
from minigpt.models import KVCache
from minigpt.verify import self_test


def test_check_command_passes_without_pytorch(cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not installed')")
    result = cli("check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 7
    for expected in "1,024,384", "(8, 128, 64)", "ln 64 is 4.16", "1,856 parameters in 28 tensors":
        assert expected in result.stdout
    assert "largest absolute error" in result.stdout
    assert "largest relative error" in result.stdout


def test_check_command_names_failure_and_runs_remaining_checks(run_command, monkeypatch):
    results = [
        verify.CheckResult("first", False, "off by 2"),
        verify.CheckResult("second", True, ""),
    ]
    monkeypatch.setattr(verify, "run_checks", lambda: results)
    result = run_command("check")
    assert result.exit_code == 1
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["FAILED", "ok"]
    assert result.stderr == "minigpt: failed checks: first\n"


def inject_kernel_error(monkeypatch, name, factor, backend="numba"):
    """Scale a kernel's result, on one backend."""
    kernel = getattr(kernels, name)

    def scaled_kernel(*arguments):
        result, scale = kernel(*arguments), factor if kernels.get_backend() == backend else 1
        return (result[0] * scale, *result[1:]) if isinstance(result, tuple) else result * scale

    monkeypatch.setattr(kernels, name, scaled_kernel)


def test_check_new_model_detects_large_initial_logits(monkeypatch):
    inject_kernel_error(monkeypatch, "layer_norm", 10, kernels.get_backend())
    assert [check.name for check in self_test.check_new_model() if not check.passed] == [
        "first loss"
    ]


@pytest.mark.slow
def test_check_gradients_detects_error_of_one_thousandth(monkeypatch):
    inject_kernel_error(monkeypatch, "gelu_backward", 1.001, kernels.get_backend())
    assert not self_test.check_gradients().passed


@pytest.mark.parametrize("name", ["swiglu_backward", "rms_norm_backward"])
def test_check_gradients_of_llama_detects_error_of_one_thousandth(monkeypatch, name):
    inject_kernel_error(monkeypatch, name, 1.001, kernels.get_backend())
    assert not self_test.check_gradients("", self_test.GRADCHECK_LLAMA_CONFIG).passed


@pytest.mark.parametrize(
    "name",
    ["gelu", "gelu_backward", "attention", "attention_backward", "rope", "swiglu", "rms_norm"],
)
def test_check_compiled_kernels_detects_error_of_one_thousandth(name, monkeypatch):
    inject_kernel_error(monkeypatch, name, 1.001)
    assert not self_test.check_compiled_kernels().passed


def test_check_cache_detects_lengths_that_do_not_advance(monkeypatch):
    monkeypatch.setattr(KVCache, "end_forward", lambda cache, succeeded: None)
    assert not self_test.check_cache().passed
