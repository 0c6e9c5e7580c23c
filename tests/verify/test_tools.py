"""Every mutation still applies to the source, and both tools fail when they should."""

import ast
from dataclasses import replace

import pytest

from tools.mutation_testing import pytest_process, runner
from tools.mutation_testing.mutations import MUTATIONS, Mutation
lazy from tools import parity_report

KILLING_TEST = "tests/autograd/test_engine.py::test_each_leaf_owns_its_gradient[numpy]"
HARMFUL_MUTATION = Mutation(
    name="harmful",
    file="autograd/engine.py",
    original="grad = total.array if total.is_owned else kernels.copy(total.array)",
    mutated="grad = total.array",
    priority_tests=(KILLING_TEST,),
)


def test_mutations_have_unique_names_and_number_at_least_25():
    assert len({mutation.name for mutation in MUTATIONS}) == len(MUTATIONS) >= 25


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_mutation_applies_and_changes_the_ast(mutation):
    assert mutation.is_applicable(runner.ROOT)
    source = (runner.ROOT / "minigpt" / mutation.file).read_text("utf-8")
    mutated_source = source.replace(mutation.original, mutation.mutated)
    assert not ast.compare(ast.parse(source), ast.parse(mutated_source))
    assert (runner.ROOT / mutation.priority_tests[0]).is_file()


def test_run_mutations_fails_for_stale_mutation(capsys):
    assert not runner.run_mutations([replace(HARMFUL_MUTATION, original="no such text")])
    assert "harmful: NO LONGER APPLIES" in capsys.readouterr().out


@pytest.mark.slow
def test_run_mutations_fails_for_surviving_mutation(capsys, monkeypatch):
    monkeypatch.setattr(runner, "FALLBACK_TESTS", [KILLING_TEST])
    monkeypatch.setattr(pytest_process, "PRELOADED_MODULES", [pytest_process.__name__])
    equivalent = replace(HARMFUL_MUTATION, name="equivalent", mutated="grad = total.array.copy()")
    assert not runner.run_mutations([HARMFUL_MUTATION, equivalent])
    assert capsys.readouterr().out.splitlines() == [
        f"harmful: killed by {KILLING_TEST}",
        "equivalent: SURVIVED",
        "1 of 2 mutations killed",
    ]


@pytest.mark.slow
def test_parity_report_has_row_for_each_op_and_fails_for_mismatch(capsys, monkeypatch):
    [correct] = (op for op in parity_report.OPS if op.name == "tanh")
    incorrect = replace(correct, reference=lambda x: x.tanh() * 1.001, variant="scaled")
    monkeypatch.setattr(parity_report, "OPS", [correct, incorrect])
    monkeypatch.setattr(parity_report, "EXAMPLE_COUNT", 3)
    assert parity_report.main() == 1
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    percent_of_bound = {row[0]: float(row[4].rstrip("%")) for row in rows[2:5]}
    assert max(percent_of_bound["`tanh`"], percent_of_bound["whole model"]) < 100
    assert percent_of_bound["`tanh scaled`"] > 100
