"""Assertions on errors and on the files that a failed call must leave unchanged."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from minigpt import MinigptError


@contextmanager
def raises_minigpt_error(*substrings):
    """Assert that the block raises a one-line MinigptError that contains all `substrings`."""
    with pytest.raises(MinigptError) as exc_info:
        yield
    message = str(exc_info.value)
    assert "\n" not in message
    for substring in substrings:
        assert str(substring) in message


def snapshot_directory(directory="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}
