import pytest

from minigpt.training import samples
from tests.training.helpers import make_corpus, write_file


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """Change to an empty directory that holds story.txt."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(samples, "SAMPLE_LENGTH", 10)  # or sampling would take most of the time
    write_file("story.txt", make_corpus())
