"""The built-in corpora and their downloads."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote
lazy from pydoc_data.topics import topics

lazy import pooch

from minigpt.errors import MinigptError
from minigpt.text.files import decode_file
from minigpt.text.normalization import normalize
from minigpt.validation import validate_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetSpec:
    load_text: Callable[[], str]
    attribution: str


@dataclass(frozen=True)
class Download:
    """A file that is downloaded once and verified against its SHA-256."""

    filename: str
    url: str
    sha256: str

    def fetch_file(self) -> Path:
        """Return the file's path in MINIGPT_DATA or the cache. An existing file is not replaced."""
        directory = os.environ.get("MINIGPT_DATA") or pooch.os_cache("minigpt")
        path = validate_path("MINIGPT_DATA", directory) / self.filename
        if not path.exists():
            self._download(path)
        elif pooch.file_hash(str(path)) != self.sha256:
            raise MinigptError(f"{path} has the wrong checksum; remove it to download it again")
        return path

    def _download(self, path: Path) -> None:
        logger.info("downloading %s to %s", self.url, path)
        pooch.get_logger().setLevel(logging.WARNING)  # it would print the same line itself
        try:
            pooch.retrieve(self.url, f"sha256:{self.sha256}", path.name, path.parent)
        except OSError as error:
            raise MinigptError(
                f"cannot download {self.url} ({type(error).__name__}); save it as {path} yourself, "
                "set MINIGPT_DATA to another directory, or use python-docs, which needs no network"
            ) from error
        except ValueError as error:
            raise MinigptError(
                f"{self.url} arrived with the wrong checksum and was discarded; try again"
            ) from error


_GITHUB = "https://raw.githubusercontent.com"
MUTANABBI = Download(
    "mutanabbi-source.txt",
    f"{_GITHUB}/hayderkharrufa/arabic_poem_generator/82f2ed726ec6270c3ee1d2f7c7aa1783df973708/"
    + quote("input/المتنبي.txt"),
    "0050b21f79cadf2881b796b1c93aad64051be6244e816dedbca643a76d95af5b",
)
SHAKESPEARE = Download(
    "tinyshakespeare.txt",
    f"{_GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/"
    "data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
_HEADING = "وقال أيضا"  # "and he also said"


def load_python_docs() -> str:
    """Return the topics of `help()` without duplicate paragraphs, which leak into validation."""
    paragraphs = (part.strip("\n") for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) + "\n"


def load_shakespeare() -> str:
    return decode_file(SHAKESPEARE.fetch_file(), None)


def load_mutanabbi() -> str:
    return clean_poems(normalize(decode_file(MUTANABBI.fetch_file(), None)))


def clean_poems(source: str) -> str:
    """Join each pair of hemistichs (half-verses) into one line, and remove duplicate verses."""
    poems, seen = [], set[str]()
    for hemistichs in _iter_hemistichs(source):
        verses = map(" * ".join, zip(hemistichs[::2], hemistichs[1::2], strict=False))
        if new_verses := [verse for verse in dict.fromkeys(verses) if verse not in seen]:
            poems.append("\n".join(new_verses))
            seen.update(new_verses)
    # A deterministic shuffle, so that the tail split is representative of the corpus.
    poems.sort(key=lambda poem: sha256(poem.encode()).hexdigest())
    return "\n\n".join(poems) + "\n"


def _iter_hemistichs(source: str) -> Iterator[list[str]]:
    """Yield the lines of each poem without shadda, the only diacritic in the source."""
    source = re.sub(" +", " ", source.replace("\N{ARABIC SHADDA}", ""))
    for poem in re.split(r"\n\s*\n", source):
        yield [line for line in map(str.strip, poem.split("\n")) if line and line != _HEADING]


DATASETS = frozendict(
    {
        "python-docs": DatasetSpec(
            load_python_docs,
            "Python's documentation, by the Python Software Foundation (PSF License)",
        ),
        "mutanabbi": DatasetSpec(
            load_mutanabbi,
            "The poems of al-Mutanabbi (10th century, public domain), "
            "from github.com/hayderkharrufa/arabic_poem_generator (MIT)",
        ),
        "shakespeare": DatasetSpec(
            load_shakespeare,
            "Shakespeare's plays (public domain), from github.com/karpathy/char-rnn (MIT)",
        ),
    }
)
