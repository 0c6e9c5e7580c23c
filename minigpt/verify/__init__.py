"""Verification without PyTorch: of gradients, of this installation, and of another port."""

# Not lazy: importing the submodule `gradcheck` or `trace` would replace the function of that name.
from minigpt.verify.diagnosis.diagnose import Diagnosis, Fault, diagnose
from minigpt.verify.gradcheck import GradcheckResult, gradcheck
from minigpt.verify.metrics import relative_error
from minigpt.verify.self_test import CheckResult, run_checks
from minigpt.verify.tensor_diff import Comparison, DiffResult, diff, first_difference
from minigpt.verify.trace import trace
from minigpt.verify.trace_files import write_trace

__all__ = [
    "CheckResult",
    "Comparison",
    "Diagnosis",
    "DiffResult",
    "Fault",
    "GradcheckResult",
    "diagnose",
    "diff",
    "first_difference",
    "gradcheck",
    "relative_error",
    "run_checks",
    "trace",
    "write_trace",
]
