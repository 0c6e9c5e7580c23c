"""The examples of docs/porting.md, and `diff` and `diagnose` on transformers' models."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from minigpt import GPT, LanguageModel, load, verify
from minigpt.formats import TensorFile, write_tensors
from minigpt.verify.self_test import perturb_weights

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/porting.md").read_text("utf-8")
[PORT_CODE] = re.findall(r"```py\n(.*?)```", GUIDE, re.S)


@pytest.fixture
def check_port(run_command):
    """Runs the PyTorch port of docs/porting.md with the correct epsilon, then with a wrong one."""

    def check(model, text):
        run_command("trace", str(model), text, "--out", "expected.safetensors")
        exec(PORT_CODE.replace('"data/mutanabbi"', repr(str(model))), {})
        result = run_command("diff", "expected.safetensors", "port.safetensors")
        assert result.exit_code == 0, result.stdout

        arguments = f"{str(model)!r}, layer_norm_epsilon=1e-6"
        exec(PORT_CODE.replace('"data/mutanabbi"', arguments), {})
        port = TensorFile("port.safetensors")
        names = [name for name in port.shapes if re.fullmatch(r"ids|h\.\d+|logits", name)]
        write_tensors("blocks.safetensors", {name: port.read(name) for name in names})
        result = run_command("diff", "expected.safetensors", "blocks.safetensors", "--shared-only")
        assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "first difference: h.0")
        for name in "expected.safetensors", "port.safetensors":
            Path(name).unlink()  # each has the size of the model

    return check


def test_porting_guide_example_has_at_most_ten_lines():
    assert len([line for line in PORT_CODE.splitlines() if line]) <= 10


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
def test_diff_default_tolerance_on_random_model(lm, check_port, is_tied):
    model = perturb_weights(GPT(replace(lm.model.config, tie_word_embeddings=is_tied)), std=0.1)
    LanguageModel(model, lm.tokenizer).save("model")
    check_port("model", "a bad egg")


@pytest.mark.parametrize("text", ["عل", "على قدر أهل العزم"], ids=len)
def test_diff_default_tolerance_on_trained_model(check_port, text):
    check_port(ROOT / "data/mutanabbi", text)


@pytest.mark.slow
@pytest.mark.usefixtures("external_data_directory")
def test_diff_default_tolerance_on_gpt2(check_port):
    check_port("openai-community/gpt2", "The quick brown fox jumps over the lazy dog")


def test_diagnose_prints_output_of_porting_guide_example(run_command, tmp_path):
    (tmp_path / "data").symlink_to(ROOT / "data")
    code, output = (
        re.search(f"```{kind}\n(.*?)```", GUIDE, re.S)[1] for kind in ("python", "text")
    )
    exec(code, {})
    result = run_command("diagnose", "data/mutanabbi", "port.npz")
    start, end = output.split("...\n")
    assert (result.exit_code, result.stdout[: len(start)]) == (1, start)
    assert result.stdout.endswith(end)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("model", "text"),
    [
        (str(ROOT / "data/mutanabbi"), "على قدر أهل العزم"),
        pytest.param(
            "openai-community/gpt2", "It was the best of times, it was", marks=pytest.mark.slow
        ),
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "One, two, three, four", marks=pytest.mark.slow
        ),
    ],
    ids=["mutanabbi", "gpt2", "smollm2"],
)
def test_diagnose_passes_transformers(request, tmp_path, monkeypatch, model, text, precision):
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("external_data_directory")
    monkeypatch.chdir(tmp_path)
    lm = load(model)
    write_tensors("expected.safetensors", {"ids": [lm.tokenizer.encode(text)]})
    exec(PORT_CODE.replace('"data/mutanabbi"', f"{model!r}, dtype={precision!r}"), {})
    diagnosis = verify.diagnose(lm.model, "port.safetensors")
    Path("port.safetensors").unlink()  # it has the size of the model
    assert (diagnosis.faults, diagnosis.precision) == ([], precision)
    assert set(diagnosis.compared_names) == set(verify.trace(lm.model, [1, 2])) - {"ids"}
