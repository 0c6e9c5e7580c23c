import pytest

from tests.formats.helpers import make_lm


@pytest.fixture
def lm():
    return make_lm()


@pytest.fixture
def directory(lm, tmp_path):
    """The directory in which `lm` is saved."""
    lm.save(tmp_path / "model")
    return tmp_path / "model"
