"""Formatting a command that the user can paste into the platform's shell."""

import re
import shlex
import sys
from collections.abc import Iterable

IS_WINDOWS = sys.platform == "win32"


def format_shell_command(words: Iterable[str]) -> str:
    return " ".join(map(_quote_for_windows if IS_WINDOWS else shlex.quote, words))


def _quote_for_windows(word: str) -> str:
    """Quote for both cmd.exe and PowerShell or, where no form suits both, for PowerShell."""
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    if re.search('[$`"“”„]', word):  # special inside PowerShell's double quotes
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word) + '"'  # or a backslash escapes the quote
