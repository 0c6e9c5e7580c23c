"""Peak memory for a corpus of 100 MB, from the file to its token ids."""

import json

import pytest

from tests.memory import measure_peak_rss, requires_linux
from tests.text.samples import ARABIC

FILE_BYTES = 10**8
ENGLISH = "To be, or not to be\n"

pytestmark = [requires_linux, pytest.mark.slow]


@pytest.mark.parametrize(
    ("line", "ending", "max_ratio"),
    [
        (ENGLISH, "", 3),
        (ARABIC.replace("\n", "\r\n"), "", 5),
        (ENGLISH, "🙂", 6),  # a str with one emoji takes four bytes for every character
    ],
    ids=["english", "arabic-crlf", "one-emoji"],
)
def test_read_corpus_memory_for_plain_text(tmp_path, child_env, line, ending, max_ratio):
    path, line_count = tmp_path / "large.txt", FILE_BYTES // len(line.encode())
    path.write_bytes(line.encode() * line_count + ending.encode())
    code = (
        "from minigpt.text import Tokenizer, read_corpus\n"
        f"text = read_corpus({str(path)!r}).text\n"
        "ids = Tokenizer.characters(text).encode_array(text)\n"
        f"assert len(ids) == {line_count * len(line.replace('\r', '')) + len(ending)}"
    )
    assert measure_peak_rss(code, child_env) < max_ratio * FILE_BYTES
    path.unlink()


def test_read_corpus_memory_for_jsonl(tmp_path, child_env):
    line = json.dumps({"id": 1, "text": ARABIC}, ensure_ascii=False).encode() + b"\n"
    path, record_count = tmp_path / "large.jsonl", FILE_BYTES // len(line)
    path.write_bytes(line * record_count)
    code = (
        "from minigpt.text import END_OF_TEXT, read_corpus, split_corpus\n"
        f"texts = split_corpus(read_corpus({str(path)!r}).text, 'interleaved')\n"
        f"assert sum(text.count(END_OF_TEXT) for text in texts) == {record_count}"
    )
    assert measure_peak_rss(code, child_env) < 4 * FILE_BYTES
    path.unlink()
