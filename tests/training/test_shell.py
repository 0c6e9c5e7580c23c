import shlex

import pytest

from minigpt.training import shell


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (r"runs\story", r"runs\story"),
        (r"C:\شعر\a.txt", r"C:\شعر\a.txt"),
        ("1e-05", "1e-05"),
        ("", '""'),
        (r"my runs\it's", '"my runs\\it\'s"'),
        ("a&b;(c),d", '"a&b;(c),d"'),
        ("my texts\\", '"my texts\\\\"'),
        ("it's $5", "'it''s $5'"),
    ],
)
def test_format_shell_command_quotes_for_windows(monkeypatch, word, expected):
    monkeypatch.setattr(shell, "IS_WINDOWS", True)
    assert shell.format_shell_command(["minigpt", word]) == f"minigpt {expected}"


def test_format_shell_command_quotes_for_posix(monkeypatch):
    monkeypatch.setattr(shell, "IS_WINDOWS", False)
    words = ["minigpt", "train", r"it's a\$5.txt"]
    assert shlex.split(shell.format_shell_command(words)) == words
