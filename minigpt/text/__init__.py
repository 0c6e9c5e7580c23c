"""From files to token ids: corpora, their splits, and tokenizers."""

from minigpt.text.chat_template import (
    Message,
    encode_chat,
    encode_chat_with_mask,
    get_chat_template,
    validate_messages,
)
from minigpt.text.corpus import (
    CORPUS_FORMATS,
    Corpus,
    create_corpus,
    get_corpus_name,
    read_corpus,
)
from minigpt.text.corpus_v1 import read_corpus_v1, split_corpus_v1
from minigpt.text.datasets import DATASETS
from minigpt.text.normalization import normalize
from minigpt.text.sft_examples import Example, split_examples
from minigpt.text.split import SPLITS, shuffle_documents, shuffle_sorted_lists, split_corpus
from minigpt.text.tokenizer import END_OF_TEXT, Tokenizer

__all__ = [
    "CORPUS_FORMATS",
    "DATASETS",
    "END_OF_TEXT",
    "SPLITS",
    "Corpus",
    "Example",
    "Message",
    "Tokenizer",
    "create_corpus",
    "encode_chat",
    "encode_chat_with_mask",
    "get_chat_template",
    "get_corpus_name",
    "normalize",
    "read_corpus",
    "read_corpus_v1",
    "shuffle_documents",
    "shuffle_sorted_lists",
    "split_corpus",
    "split_corpus_v1",
    "split_examples",
    "validate_messages",
]
