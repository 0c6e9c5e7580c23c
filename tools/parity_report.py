"""python -m tools.parity_report: the worst errors against PyTorch, as Markdown tables.

It draws its cases as the parity tests do, and exits with 1 if an error exceeds its bound.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minigpt import kernels
from tests.parity.model_pair import draw_model_case, make_large_case
from tests.parity.op_specs import OPS
from tests.parity.trajectories import create_adamw, create_muon_and_adamw, train_model_pair
from tests.tolerances import MAX_ERROR_RATIO, TRAJECTORY_TOLERANCE, get_reference_error_bound

EXAMPLE_COUNT = 100
COLUMNS = ("float64", "float32, Numba", "float32, NumPy", "Fraction of bound", "Ratio to PyTorch")


class Measurement(NamedTuple):
    max_error: float  # over the value and the gradients of one case
    bound: float


type Errors = dict[str, float]
type MeasureFn = Callable[[st.DataObject, str], Measurement]
type LargeCaseFn = Callable[[], tuple[Errors, Errors]]  # minigpt's errors and PyTorch's


def main() -> int:
    _print_header("", *COLUMNS)
    passed = [
        _report_errors(f"`{op.name}`", partial(_measure_op, op), op.compute_large_case_errors)
        for op in OPS
    ]
    pair, ids, targets = make_large_case("mini")
    measure_large_case = partial(pair.compute_large_case_errors, ids, targets)
    passed.append(_report_errors("whole model", _measure_model, measure_large_case))
    print()
    _print_header("100 steps in float64", "Error", "Bound")
    for name, create_optimizers in ("AdamW", create_adamw), ("Muon", create_muon_and_adamw):
        error = max(train_model_pair(create_optimizers)[0].values())
        _print_row(name, f"{error:.0e}", f"{TRAJECTORY_TOLERANCE:.0e}")
        passed.append(error <= TRAJECTORY_TOLERANCE)
    return 0 if all(passed) else 1


def _measure_op(op: Any, data: st.DataObject, dtype: str) -> Measurement:
    arguments = op.draw_arguments(data, dtype)
    errors = op.compute_errors(op.run_minigpt(arguments), arguments)
    return Measurement(max(errors.values()), op.get_tolerance(dtype, arguments))


def _measure_model(data: st.DataObject, dtype: str) -> Measurement:
    pair, ids, targets = draw_model_case(data, dtype)
    errors = pair.compute_errors(pair.run_minigpt(ids, targets), pair.run_torch(ids, targets))
    return Measurement(max(errors.values()), pair.get_tolerance(ids))


def _report_errors(name: str, measure: MeasureFn, measure_large_case: LargeCaseFn) -> bool:
    """Print one row, and return whether all its errors are within their bounds."""
    max_errors, bound_fractions, error_ratios = [], [], []
    for dtype, backend in ("float64", "numpy"), ("float32", "numba"), ("float32", "numpy"):
        with kernels.use_backend(backend):
            measurements = _measure_random_cases(measure, dtype)
            if dtype == "float32":
                errors, torch_errors = measure_large_case()
                error_ratios += [
                    MAX_ERROR_RATIO * error / get_reference_error_bound(torch_errors[key])
                    for key, error in errors.items()
                ]
        max_errors.append(max(error for error, _ in measurements))
        bound_fractions += [error / bound for error, bound in measurements]
    cells = [f"{error:.0e}" if error else "0" for error in max_errors]
    _print_row(name, *cells, f"{max(bound_fractions):.0%}", f"{max(error_ratios):.1f}")
    return max(bound_fractions) <= 1 and max(error_ratios) <= MAX_ERROR_RATIO


def _measure_random_cases(measure: MeasureFn, dtype: str) -> list[Measurement]:
    measurements = []

    @settings(
        max_examples=EXAMPLE_COUNT,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def measure_case(data: st.DataObject) -> None:
        measurements.append(measure(data, dtype))

    measure_case()
    return measurements


def _print_header(*titles: str) -> None:
    _print_row(*titles)
    _print_row(*["---"] * len(titles))


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
