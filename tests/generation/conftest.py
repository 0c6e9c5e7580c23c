import pytest

from minigpt.text import Tokenizer


@pytest.fixture
def low_draft_cost(monkeypatch):
    """No draft model saves time on a model as small as a test's, so use a cost like GPT-2's."""
    monkeypatch.setattr("minigpt.generation.speculative.estimate_draft_cost", lambda *models: 0.3)


@pytest.fixture(scope="session")
def bpe():
    """A byte-level tokenizer with a few merges. It encodes an emoji as four tokens."""
    return Tokenizer.train_bpe("على قدر أهل العزم تأتي العزائم " * 9, 276, end_of_text=True)
