import pytest

from minigpt.autograd.ops.random import default_generator


@pytest.fixture(autouse=True)
def seed_default_generator(monkeypatch):
    """Seed it for this test alone."""
    monkeypatch.setattr(default_generator, "_rng", None)
    default_generator.manual_seed(0)
