import pytest
from typer.testing import CliRunner

from minigpt import GPT, GPTConfig, LanguageModel
from minigpt.cli.verify import commands
from minigpt.text import Tokenizer
from minigpt.verify.self_test import perturb_weights


@pytest.fixture
def lm():
    tokenizer = Tokenizer.from_alphabet(" abcdefgh")
    config = GPTConfig(tokenizer.vocab_size, n_positions=12, n_layer=2, n_head=2, n_embd=16)
    return LanguageModel(perturb_weights(GPT(config), std=0.1), tokenizer)


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Runs a command in this process, in the test's temporary directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(commands, args, catch_exceptions=False)
