from hypothesis import example, given
from hypothesis import strategies as st

from minigpt.report import MemorizationStats, measure_memorization, memorization

VERSE = "على قدر أهل العزم تأتي العزائم"
FRAGMENTS = st.sampled_from(["a", "b", " ", "\0", "😀", "abababab", "to be, or not ", VERSE])
TEXTS = st.lists(FRAGMENTS, max_size=12).map("".join)


@given(TEXTS, TEXTS, st.integers(1, 50))
@example(VERSE + " b", f"a{VERSE}a", 3)
def test_measure_memorization_matches_brute_force_search(monkeypatch, text, corpus, chunk_size):
    monkeypatch.setattr(memorization, "CHUNK_SIZE", chunk_size)
    spans = [(a, b) for a in range(len(text)) for b in range(a + 8, len(text) + 1)]
    found = [(a, b) for a, b in spans if text[a:b] in corpus]
    stats = measure_memorization(text, corpus)
    assert stats.longest_match == max((text[a:b] for a, b in found), key=len, default="")
    assert stats.copied_count == len({i for a, b in found if b - a >= 20 for i in range(a, b)})


def test_measure_memorization_finds_copied_verse_among_unknown_words():
    stats = measure_memorization(f"زخف\n{VERSE}\nقدر", f"وقال * {VERSE} * وتأتي")
    assert stats == MemorizationStats(
        character_count=38, copied_count=30, longest_match=VERSE, word_count=8, known_word_count=7
    )


def test_measure_memorization_splits_words_at_punctuation_but_not_at_diacritics(monkeypatch):
    monkeypatch.setattr(memorization, "CHUNK_SIZE", 4)  # would cut "thereof" into two words
    stats = measure_memorization("thereof; ther eof, قَدْر قَ", "(thereof) قَدْر!")
    assert (stats.word_count, stats.known_word_count) == (5, 2)


def test_measure_memorization_accepts_empty_sample():
    assert measure_memorization("", "text") == MemorizationStats(0, 0, "", 0, 0)


def test_measure_memorization_handles_corpus_of_one_repeated_letter():
    stats = measure_memorization("a" * 100 + "b" + "a" * 139, "a" * 2_000_000)
    assert (stats.copied_count, len(stats.longest_match), stats.known_word_count) == (239, 139, 0)


def test_measure_memorization_does_not_count_end_of_text_as_characters(monkeypatch):
    monkeypatch.setattr(memorization, "CHUNK_SIZE", 7)
    corpus = "anna<|endoftext|>maria<|endoftext|>zoe<|endoftext|>"
    stats = measure_memorization("anna<|endoftext|>maria<|endoftext|>text", corpus)
    assert stats == MemorizationStats(
        character_count=13, copied_count=0, longest_match="", word_count=3, known_word_count=2
    )
