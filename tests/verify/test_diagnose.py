"""`diagnose` on an independent port, with and without injected mistakes."""

import re
from functools import cache
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

from minigpt import GPT, MinigptError, nn, verify
from minigpt.verify.diagnosis import search
from minigpt.verify.diagnosis.checks import ActivationCheck
from minigpt.verify.diagnosis.graph import ModuleGraph
from minigpt.verify.diagnosis.mistakes import MISTAKES
from minigpt.verify.diagnosis.port_trace import PortTrace
from minigpt.verify.diagnosis.recompute import Recomputer
from tests.verify.injected_mistakes import (
    IDS,
    INJECTED_MISTAKES,
    SELECTORS,
    are_faults_exact,
    create_model,
    draw_injections,
    list_injections,
    trace_port,
)
from tests.verify.port import Port

MISTAKE_BY_KEY = {mistake.key: mistake for mistake in INJECTED_MISTAKES}

# Each mistake once for each architecture, in the last module that can make it.
SINGLE_CASES = {
    (model_type, mistake.key): name
    for model_type in ("gpt2", "llama")
    for name, mistake in list_injections(model_type)
}


def run_diagnose(model_type, tensors, **options):
    with TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "port.npz"), **tensors)
        return verify.diagnose(create_model(model_type), path, **options)


def assert_names_mistakes(model_type, injections, tensors="modules", **port_options):
    port_tensors = trace_port(create_model(model_type), injections, tensors, **port_options)
    faults = run_diagnose(model_type, port_tensors).faults
    assert are_faults_exact(faults, injections), (faults, injections)
    return faults


@cache
def diagnose_single_case(model_type, key):
    return assert_names_mistakes(model_type, [(SINGLE_CASES[model_type, key], MISTAKE_BY_KEY[key])])


@pytest.fixture
def limit_search(monkeypatch):
    """No search can explain these tests' faults, so a long one only costs time."""
    monkeypatch.setattr(search, "MAX_COST", 3e8)


@pytest.mark.parametrize("tensors", SELECTORS)
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2", "qwen3"])
def test_diagnose_passes_correct_port(model_type, tensors):
    port_tensors = trace_port(create_model(model_type), tensors=tensors)
    diagnosis = run_diagnose(model_type, port_tensors)
    assert (diagnosis.faults, diagnosis.precision) == ([], "float32")
    assert set(diagnosis.compared_names) == port_tensors.keys() - {"ids"}


@pytest.mark.parametrize(("model_type", "key"), SINGLE_CASES)
def test_diagnose_names_each_mistake(model_type, key):
    diagnose_single_case(model_type, key)


def test_mistakes_table_is_fully_covered():
    descriptions = {f.description for case in SINGLE_CASES for f in diagnose_single_case(*case)}
    assert {key for _, key in SINGLE_CASES} == MISTAKE_BY_KEY.keys()
    for mistake in MISTAKES:
        pattern = ".*".join(map(re.escape, re.split(r"\{\w+\}", mistake.description)))
        assert any(re.fullmatch(pattern, text) for text in descriptions), mistake.description


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_diagnose_names_three_random_mistakes(model_type, seed):
    assert_names_mistakes(model_type, draw_injections(model_type, seed))


def test_diagnose_separates_three_mistakes_behind_one_tensor_in_every_layer():
    mistakes = ("attend", "scale by width"), ("attend", "mask + 1"), ("c_proj", "read as [out, in]")
    injections = [
        (f"h.{n}.attn.{name}", MISTAKE_BY_KEY[key]) for n in (0, 1) for name, key in mistakes
    ]
    assert_names_mistakes("gpt2", injections)


@pytest.mark.parametrize(
    ("model_type", "tensors", "names", "key"),
    [
        ("gpt2", "logits", "h.0.mlp.act h.1.mlp.act", "erf GELU"),
        ("gpt2", "logits", "h.1.attn.attend", "cache length - 1"),
        ("gpt2", "blocks", "h.0.ln_1 h.0.ln_2 h.1.ln_1 h.1.ln_2 ln_f", "unbiased variance"),
        ("gpt2", "modules", "h.0 h.1", "MLP residual gradient overwritten"),
        ("gpt2", "internals", "h.1.attn.attend", "cache length - 1"),
        ("llama", "blocks", "layers.1.self_attn.q_rope layers.1.self_attn.k_rope", "base 2500"),
        ("llama", "internals", "layers.0.self_attn.attend", "tiled KV heads"),
        ("qwen3", "internals", "layers.0.self_attn", "split by reshape"),
        ("qwen3", "modules", "layers.0.self_attn.k_norm", "gain plus 1"),
    ],
)
def test_diagnose_names_mistakes_from_any_subset_of_tensors(model_type, tensors, names, key):
    assert_names_mistakes(
        model_type, [(name, MISTAKE_BY_KEY[key]) for name in names.split()], tensors
    )


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_diagnose_allows_for_half_precision(model_type, precision):
    dtype = getattr(torch, precision)
    diagnosis = run_diagnose(model_type, trace_port(create_model(model_type), dtype=dtype))
    assert (diagnosis.faults, diagnosis.precision) == ([], precision)
    attend = SINGLE_CASES[model_type, "no scale"]
    assert_names_mistakes(model_type, [(attend, MISTAKE_BY_KEY["no scale"])], dtype=dtype)


def test_diagnose_does_not_infer_precision_from_embeddings():
    tensors = trace_port(create_model("gpt2"))
    tensors["wte"] = tensors["wte"].astype(np.float16)
    assert run_diagnose("gpt2", {k: tensors[k] for k in ("ids", "wte")}).precision == "float32"


@pytest.mark.usefixtures("limit_search")
def test_diagnose_suggests_precision_that_values_do_not_show():
    tensors = trace_port(create_model("gpt2"), tensors="blocks", dtype=torch.bfloat16)
    tensors = {k: tensors[k] * (1 + 1e-6) for k in ("h.0", "h.1", "logits")} | {"ids": IDS}
    assert run_diagnose("gpt2", tensors).suggested_precision == "bfloat16"
    assert run_diagnose("gpt2", tensors, precision="bfloat16").faults == []


def test_diagnose_passes_gradients_that_are_exactly_zero():
    tensors = trace_port(create_model("llama"), ids=[3, 1])
    tensors["grad.layers.1.self_attn.k_proj.weight"] += 1e-9  # as fused attention leaves
    assert run_diagnose("llama", tensors).faults == []


def trace_port_with_unknown_mistake(tensors, error=0.25):
    class FaultyPort(Port):
        def record(self, name, x):
            if name == "h.0.mlp.c_fc":
                x = x.clone()
                x[4, 7] += error
            return super().record(name, x)

    model = create_model("gpt2")
    port = FaultyPort(model.config, model.state_dict(), [("h.1.ln_2", "no bias")])
    return {name: x for name, x in port.trace(IDS).items() if tensors(name)}


@pytest.mark.usefixtures("limit_search")
def test_diagnose_locates_unknown_fault_and_checks_later_modules():
    tensors = trace_port_with_unknown_mistake(SELECTORS["modules"])
    diagnosis = run_diagnose("gpt2", tensors)
    unknown, known = diagnosis.faults
    value = tensors["h.0.mlp.c_fc"][4, 7]
    assert unknown == (
        "h.0.mlp.c_fc",
        "no known mistake matches; at position 4, channel 7, "
        f"expected {value - 0.25:.4g}, got {value:.4g}",
        False,
    )
    assert known == ("h.1.ln_2", "the bias is missing", True)
    assert set(diagnosis.skipped_names) == {name for name in tensors if name.startswith("grad.")}
    assert diagnosis.suggested_precision is None


@pytest.mark.usefixtures("limit_search")
@pytest.mark.parametrize(
    ("names", "module", "missing"),
    [
        ("logits", "logits", "wte, wpe, h.0, h.1, ln_f"),
        ("wte wpe h.0", "h.0", "h.0.ln_1, h.0.attn, h.0.ln_2, h.0.mlp"),
        ("h.0.ln_2 h.0.mlp", "h.0.mlp", "h.0.mlp.c_fc, h.0.mlp.act"),
        ("h.1.ln_1 h.1.ln_2 logits", "h.1.ln_1", "wte, wpe, h.0"),  # the later ones depend on h.0
    ],
)
def test_diagnose_says_which_tensors_would_narrow_a_fault(names, module, missing):
    tensors = trace_port_with_unknown_mistake(["ids", *names.split()].__contains__)
    [fault] = run_diagnose("gpt2", tensors).faults
    assert fault.module == module
    assert fault.description.endswith(f"; to narrow it down, also write {missing}")


@pytest.mark.parametrize("error", [np.nan, np.inf])
def test_diagnose_reports_only_first_non_finite_tensor(error):
    [fault] = run_diagnose(
        "gpt2", trace_port_with_unknown_mistake(SELECTORS["modules"], error)
    ).faults
    assert fault.module == "h.0.mlp.c_fc"
    assert re.search(f"position 4, channel 7, expected .*, got {error}$", fault.description)


@pytest.mark.usefixtures("limit_search")
def test_diagnose_locates_unknown_gradient_fault():
    tensors = trace_port(create_model("gpt2"))
    tensors["grad.h.0.mlp.c_fc.weight"][2, 5] += 1e-3
    [fault] = run_diagnose("gpt2", tensors).faults
    assert fault.module == "h.0.mlp.c_fc"
    assert "at grad.h.0.mlp.c_fc.weight[2, 5], expected" in fault.description


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_mistakes_compose_in_pairs_without_changing_the_model(model_type, tmp_path):
    model = create_model(model_type)
    np.savez(tmp_path / "port.npz", **verify.trace(model, IDS, internals=True, decode_steps=3))
    port, graph = PortTrace(tmp_path / "port.npz", 13, 16), ModuleGraph(model)
    port.load_activations(graph)
    recomputer = Recomputer(graph, port, "float32")
    for site in (site for site in port.activations if site.layer != 0):
        check = ActivationCheck(recomputer, site)
        candidates = {h.mistake: h for h in search.list_candidates(check) if h.sites == (site,)}
        for pair in combinations(candidates.values(), 2):
            guessed = [h._replace(value=0.5) if h.mistake.is_fitted else h for h in pair]
            assert check.compute(guessed).shape == check.actual.shape
        assert check.matches((), check.compute(()))


def test_diagnose_rejects_modified_model(tmp_path):
    model = GPT(create_model("gpt2").config)
    model.ln_f = nn.RMSNorm(24)
    verify.write_trace(tmp_path / "trace", verify.trace(model, IDS))
    with pytest.raises(MinigptError, match="use trace and diff"):
        verify.diagnose(model, tmp_path / "trace")


def test_diagnose_command_prints_faults_then_one_summary_line(lm, run_command):
    lm.save("model")
    tensors = verify.trace(lm.model, [1, 2, 3], grad=False)
    verify.write_trace("port", tensors | {"\x1b[2J\n": tensors["logits"]})
    result = run_command("diagnose", "model", "port")
    assert (result.exit_code, result.stdout) == (
        0,
        "compared 22 tensors for 3 tokens at float32 precision: no fault; "
        "ignored 1 unknown name, such as \\x1b[2J\\n\n",
    )
    lm.model.h[1].attn.attend.scale = 0.25
    verify.write_trace("port", verify.trace(lm.model, [1, 2, 3], grad=False))
    result = run_command("diagnose", "model", "port")
    assert (result.exit_code, result.stdout.splitlines()) == (
        1,
        [
            "fault: h.1.attn.attend: attention scale is 1/sqrt(16), expected 1/sqrt(8)",
            "compared 22 tensors for 3 tokens at float32 precision: 1 fault",
        ],
    )
    for arguments in ("missing", "port"), ("model", "missing"):
        result = run_command("diagnose", f"./{arguments[0]}", arguments[1])
        assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
