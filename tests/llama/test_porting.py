"""The port in docs/llama.md matches a trace, and `diff` locates a wrong `rope_theta`."""

import re
from pathlib import Path

import pytest

from minigpt import verify
from tests.formats.helpers import edit_json
from tests.llama.variants import make_lm

PAGE = Path(__file__).parents[2] / "docs/llama.md"
[PORT_CODE] = re.findall(r"```py\n(.*?)```", PAGE.read_text("utf-8"), re.S)


def find_first_difference():
    exec(PORT_CODE, {})
    return verify.first_difference(verify.diff("expected.safetensors", "port.safetensors"))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_diff_passes_transformers_and_fails_wrong_rope_theta(tmp_path, monkeypatch, model_type):
    monkeypatch.chdir(tmp_path)
    (lm := make_lm(model_type=model_type)).save("my-llama")
    verify.write_trace("expected.safetensors", verify.trace(lm.model, [3, 1, 4, 1, 5, 9]))
    assert find_first_difference() is None
    edit_json(Path("my-llama/config.json"), rope_theta=20_000)
    assert find_first_difference() == "layers.0.self_attn.o_proj"
