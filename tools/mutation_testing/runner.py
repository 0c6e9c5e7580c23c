"""Applies each mutation to a temporary copy of the checkout, and finds a test that kills it."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.mutation_testing.mutations import Mutation
from tools.mutation_testing.pytest_process import find_first_failure

ROOT = Path(__file__).parents[2]
COPIED_DIRECTORIES = ("data", "minigpt", "reference", "tests")
FALLBACK_TESTS = (
    "tests/autograd",
    "tests/nn",
    "tests/models",
    "tests/test_optim.py",
    "tests/parity",
    "tests/kernels",
)


def run_mutations(mutations: Sequence[Mutation], root: Path = ROOT) -> bool:
    """Print the outcome of each mutation, and return whether all were killed."""
    killing_tests = []
    for mutation in mutations:
        if not mutation.is_applicable(root):
            outcome = f"NO LONGER APPLIES to {mutation.file}"
        elif test := _find_killing_test(mutation, root):
            outcome = f"killed by {test}"
            killing_tests.append(test)
        else:
            outcome = "SURVIVED"
        print(f"{mutation.name}: {outcome}", flush=True)
    if killing_tests:  # a test that always fails proves nothing
        pytest_args = [*sorted(set(killing_tests)), "-m", ""]  # some are marked slow
        with _copy_checkout(root) as checkout:
            if failing_test := find_first_failure(checkout, pytest_args):
                print(f"{failing_test} FAILS WITHOUT A MUTATION")
                return False
    print(f"{len(killing_tests)} of {len(mutations)} mutations killed")
    return len(killing_tests) == len(mutations)


def _find_killing_test(mutation: Mutation, root: Path) -> str | None:
    with _copy_checkout(root) as checkout:
        mutation.apply(checkout)
        failing_test = find_first_failure(checkout, mutation.priority_tests)
        return failing_test or find_first_failure(checkout, FALLBACK_TESTS)


@contextmanager
def _copy_checkout(root: Path) -> Iterator[Path]:
    """`__pycache__` is copied too, so only a mutation in `kernels/` causes recompilation."""
    with TemporaryDirectory(prefix="minigpt-mutation-") as directory:
        for name in COPIED_DIRECTORIES:
            shutil.copytree(root / name, Path(directory, name))
        shutil.copy(root / "pyproject.toml", directory)
        yield Path(directory)
