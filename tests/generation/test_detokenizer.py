"""Incremental detokenization and stop strings."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from minigpt.generation.detokenizer import MAX_PENDING_TOKENS, Detokenizer, StopStringMatcher
from minigpt.text import Tokenizer
from tests.generation.models import make_scripted_lm


def make_scripted_stream(text, tokenizer=None, **options):
    tokenizer = tokenizer or Tokenizer.characters(text + "x")
    script = tokenizer.encode(text)
    return make_scripted_lm(tokenizer, script).stream("x", max_new_tokens=len(script), **options)


def test_stream_buffers_an_incomplete_character(bpe):
    stream = make_scripted_stream("a🙂b", bpe)
    assert list(stream) == ["a", "🙂", "b"]
    assert stream.tokens == 6


def test_stream_supports_metaspace_and_byte_fallback():
    """As in SentencePiece, each byte of a run that has an incomplete character is one U+FFFD."""
    tokens = ["x", "▁a", "▁", *(f"<0x{byte:02X}>" for byte in "🙂".encode())]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: id_ for id_, token in enumerate(tokens)}, [])
    )
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    lm = make_scripted_lm(Tokenizer(backend), [1, 3, 4, 5, 6, 3, 4, 5, 6, 2, 1])
    assert list(lm.stream("x", max_new_tokens=11)) == [" a", "🙂", "🙂", " ", " a"]


@pytest.mark.parametrize(
    "invalid_byte_count", range(MAX_PENDING_TOKENS - 4, MAX_PENDING_TOKENS + 1)
)
def test_stream_keeps_a_character_whole_after_many_invalid_bytes(bpe, invalid_byte_count):
    script = bpe.encode("🙂")[:1] * invalid_byte_count + bpe.encode("🙂🙂a")
    text = make_scripted_lm(bpe, script).generate("x", max_new_tokens=len(script))
    assert text == "\ufffd" * invalid_byte_count + "🙂🙂a"


def test_generate_ending_inside_a_character_matches_decode(bpe):
    script = bpe.encode("a🙂")[:-1]
    assert make_scripted_lm(bpe, script).generate("x", max_new_tokens=4) == bpe.decode(script)


@given(seed=st.integers(0, 1000))
def test_stream_and_generate_match_decode(bpe, seed):
    rng = np.random.default_rng(seed)
    parts = [bpe.encode(text) for text in ("🙂", "€", "\ufffd", " العزم", "a")]
    parts += [[id_] for id_ in rng.integers(bpe.vocab_size, size=4).tolist()] + [parts[0][:3]]
    script = [id_ for index in rng.integers(len(parts), size=20) for id_ in parts[index]]
    lm, options = (
        make_scripted_lm(bpe, script),
        {"max_new_tokens": len(script), "stop_at_eos": False},
    )
    assert "".join(lm.stream("x", **options)) == lm.generate("x", **options) == bpe.decode(script)


def test_detokenizer_input_is_bounded_on_invalid_bytes(bpe):
    lengths, lead_byte_id = [], bpe.encode("🙂")[0]
    detokenizer = Detokenizer(lambda ids: lengths.append(len(ids)) or bpe.decode(ids), [])
    text = "".join(detokenizer.add_token(lead_byte_id) for _ in range(1000)) + detokenizer.flush()
    assert text == bpe.decode([lead_byte_id] * 1000)
    assert max(lengths) <= 2 * MAX_PENDING_TOKENS


@pytest.mark.parametrize(
    ("text", "stop", "deltas"),
    [
        ("abENDcd", "END", ["a", "b"]),
        ("aENbEENDc", "END", ["a", "ENb", "E"]),
        ("aEN", "END", ["a", "EN"]),
        ("ENDa", "END", []),
        ("ab\ncEND", ["END", "\n"], ["a", "b"]),
        ("café!", "e\N{COMBINING ACUTE ACCENT}", ["c", "a", "f"]),
    ],
)
def test_stream_ends_before_a_stop_string(text, stop, deltas):
    assert list(make_scripted_stream(text, stop=stop)) == deltas


@pytest.mark.parametrize("prompt", ["END", "EN"])
def test_stop_string_does_not_match_the_prompt(prompt):
    tokenizer = Tokenizer.characters("END")
    lm = make_scripted_lm(tokenizer, tokenizer.encode("DDDDD"))
    assert lm.generate(prompt, max_new_tokens=3, stop="END") == "DDD"


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.text("ab", min_size=1, max_size=5))
def test_stop_string_matcher_finds_the_first_match_for_any_split(deltas, stop):
    matcher, actual = StopStringMatcher([stop]), ""
    for delta_count, delta in enumerate(deltas, 1):
        if not matcher.has_matched:
            actual += matcher.add_text(delta, is_last=delta_count == len(deltas))
    assert actual == "".join(deltas).split(stop)[0]
