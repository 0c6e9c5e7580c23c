"""The content of a trace, and the faulty module that `trace` and `diff` locate."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from minigpt import MinigptError, load, nn, no_grad, verify
from minigpt import functional as F
from minigpt.formats import TensorFile
from minigpt.models import CausalLM
from tests.verify.injected_mistakes import IDS, create_model
from tests.verify.port import Port

TEXT = "a bad egg"
BLOCK_MODULES = [
    "ln_1",
    "attn.c_attn",
    "attn.c_proj",
    "attn",
    "ln_2",
    "mlp.c_fc",
    "mlp.c_proj",
    "mlp",
]


@pytest.fixture
def ids(lm):
    return lm.tokenizer.encode(TEXT)


@pytest.fixture
def compare_models(lm, run_command):
    """Saves and traces the model before and after a change, and compares traces and weights."""

    def run(change):
        for name in "before", "after":
            lm.save(name)
            assert run_command("trace", name, TEXT, "--out", f"{name}.trace").exit_code == 0
            change(dict(lm.model.named_parameters()))
        weights = run_command("diff", "before/model.safetensors", "after/model.safetensors")
        return run_command("diff", "before.trace", "after.trace"), weights

    return run


def test_trace_and_its_file_are_in_execution_order(lm, ids, tmp_path):
    blocks = [f"h.{n}.{part}".rstrip(".") for n in range(2) for part in [*BLOCK_MODULES, ""]]
    grads = [f"grad.{name}" for name in reversed(lm.model.state_dict())]
    expected = ["ids", "wte", "wpe", *blocks, "ln_f", "logits", "loss", *grads]
    verify.write_trace(tmp_path / "trace", tensors := verify.trace(lm.model, ids))
    file = TensorFile(tmp_path / "trace")
    assert json.loads(file.metadata["order"]) == expected
    np.testing.assert_equal({name: file.read(name) for name in file.shapes}, tensors)


def test_trace_matches_model_outputs_and_gradients(lm, ids, backend):
    with no_grad():
        tensors = verify.trace(lm.model, ids)
    loss = lm.model.loss([ids[:-1]], [ids[1:]])
    loss.backward()
    expected = {"ids": [ids], "logits": lm.model([ids]).data, "loss": loss.data}
    expected |= {f"grad.{name}": p.grad for name, p in lm.model.named_parameters()}
    for name, array in expected.items():
        assert_allclose(tensors[name], array, atol=1e-5, err_msg=name)


def test_trace_disables_dropout_and_does_not_modify_model(lm, ids):
    expected = verify.trace(lm.model, ids)
    lm.model.train().dropout.p = 0.5
    before = pickle.dumps(lm.model)
    np.testing.assert_equal(verify.trace(lm.model, ids), expected)
    assert pickle.dumps(lm.model) == before


def test_trace_uses_quantized_weights(lm, ids, tmp_path):
    lm.save(tmp_path / "model")
    quantized = load(tmp_path / "model", weights="int8").model
    with F.unfused():  # as in a trace; an integer product would amplify the difference in rounding
        expected = quantized([ids]).data
    assert_allclose(verify.trace(quantized, ids)["logits"], expected, atol=1e-5)


def test_diff_passes_equal_models(compare_models):
    for result in compare_models(lambda weights: None):
        assert (result.exit_code, result.stdout.splitlines()[-1]) == (
            0,
            "no difference above float32 rounding",
        )


def test_diff_names_transposed_square_weight(compare_models):
    def transpose(weights):
        weight = weights["h.1.attn.c_proj.weight"]
        weight.data = weight.data.T.copy()

    traces, weights = compare_models(transpose)
    assert traces.exit_code == weights.exit_code == 1
    assert traces.stdout.splitlines()[-1] == "first difference: h.1.attn.c_proj"
    assert "h.1.attn.c_proj.weight  (would match transposed)" in weights.stdout


@pytest.mark.parametrize("module", ["h.0.ln_1", "h.0.attn.c_attn", "h.1.mlp.c_fc", "ln_f"])
def test_diff_names_module_with_perturbed_bias(compare_models, module):
    def perturb_bias(weights):
        weights[f"{module}.bias"].data[3] += 1e-3

    traces, weights = compare_models(perturb_bias)
    assert traces.stdout.splitlines()[-1] == f"first difference: {module}"
    assert weights.stdout.splitlines()[-1].endswith(f"{module}.bias")


def test_trace_in_float32_matches_float64(lm, run_command):
    lm.save("model")
    for dtype in "float32", "float64":
        run_command("trace", "model", TEXT, "--out", dtype, "--dtype", dtype)
    assert TensorFile("float64").dtypes["logits"] == "F64"
    assert run_command("diff", "float32", "float64").exit_code == 0
    assert run_command("diff", "float32", "float64", "--tolerance", "1e-10").exit_code == 1


def test_write_trace_overwrites_only_a_trace(lm, ids, tmp_path):
    lm.save(tmp_path)
    tensors = verify.trace(lm.model, ids)
    for name in "model.safetensors", "config.json":
        before = (tmp_path / name).read_bytes()
        with pytest.raises(MinigptError, match="exists and is not a trace"):
            verify.write_trace(tmp_path / name, tensors)
        assert (tmp_path / name).read_bytes() == before
    verify.write_trace(tmp_path / "trace", tensors)
    verify.write_trace(tmp_path / "trace", {"loss": tensors["loss"]})
    assert list(TensorFile(tmp_path / "trace").shapes) == ["loss"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "2 tokens"), ("a", "2 tokens"), ("a" * 13, "13 tokens, .* is 12"), ("az", "U.007A")],
)
def test_trace_command_rejects_invalid_text_and_writes_nothing(
    lm, run_command, tmp_path, text, message
):
    lm.save("model")
    with pytest.raises(MinigptError, match=message):
        run_command("trace", "model", text, "--out", "trace")
    assert not (tmp_path / "trace").exists()


def test_trace_records_modules_of_any_causal_lm(lm):
    class BigramLM(CausalLM):
        def __init__(self):
            self.config = lm.model.config
            self.embed_tokens = nn.Embedding(self.config.vocab_size, 4)
            self.layers = [nn.LayerNorm(4)]

        token_embedding = property(lambda self: self.embed_tokens)

        def compute_features(self, ids, positions, cache):
            return self.layers[0](self.embed_tokens(ids))

    model = BigramLM()
    tensors = verify.trace(model, [1, 2, 3])
    assert list(tensors)[:5] == ["ids", "embed_tokens", "layers.0", "logits", "loss"]
    assert_allclose(tensors["layers.0"], model.features([[1, 2, 3]]).data, atol=1e-6)


@pytest.mark.parametrize("decode_steps", [0, 3, len(IDS)])
@pytest.mark.parametrize("model_type", ["gpt2", "qwen3"])
def test_trace_internals_and_decoding_steps_match_independent_port(model_type, decode_steps):
    model = create_model(model_type)
    tensors = verify.trace(model, IDS, grad=False, internals=True, decode_steps=decode_steps)
    expected = Port(model.config, model.state_dict()).trace(IDS, decode_steps, grad=False)
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        array = array.swapaxes(0, 1) if name.endswith("rope") else array
        assert_allclose(tensors[name].ravel(), array.ravel(), atol=1e-5, err_msg=name)


def test_trace_internals_do_not_change_other_tensors():
    model = create_model("llama")
    with_internals = verify.trace(model, IDS, internals=True)
    for name, array in verify.trace(model, IDS).items():
        assert_allclose(with_internals[name], array, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("spelling", ["1,2,3", "1 2 3", "[1, 2, 3]"])
def test_trace_command_takes_ids_and_options(lm, run_command, spelling):
    lm.save("model")
    run_command("trace", "model", "--ids", spelling, "--no-grad", "--internals", "--out", "a.npz")
    with np.load("a.npz") as tensors:
        assert tensors["ids"].tolist() == [[1, 2, 3]]
        assert list(tensors)[-2:] == ["ln_f", "logits"]
        assert tensors["h.0.attn.attend.probs"].shape == (1, 2, 3, 3)
    run_command("trace", "model", "--ids", spelling, "--decode-steps", "1", "--out", "a.npz")
    with np.load("a.npz") as tensors:
        assert (tensors["logits"].shape[1], list(tensors)[-1]) == (2, "decode.2.logits")
    assert run_command("diagnose", "model", "a.npz").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either TEXT or --ids"),
        (["ab", "--ids", "1,2"], "either TEXT or --ids"),
        (["--ids", "1,-2"], "non-negative integers"),
        (["--ids", "1,99"], "99"),
        (["ab", "--decode-steps", "3"], r"decode_steps must be an integer in \[0, 2\]"),
    ],
)
def test_trace_command_rejects_invalid_options(lm, run_command, arguments, message):
    lm.save("model")
    with pytest.raises(MinigptError, match=message):
        run_command("trace", "model", *arguments, "--out", "trace")
    assert not Path("trace").exists()
