"""Chat templates, against transformers' `apply_chat_template`."""

from itertools import groupby

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from minigpt import MinigptError
from minigpt.formats.hf_tokenizer import read_tokenizer
from minigpt.formats.repository import HubRepository
from minigpt.text import Tokenizer, encode_chat, encode_chat_with_mask

SPECIAL_TOKENS = ["<s>", "</s>", "<|end|>"]
TEMPLATES = {
    "headers": (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    ),
    "trimmed": (
        "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}\n"
        "  {% elif m.role == 'user' %}[Q] {{ m.content | trim }} [A]"
        "{% else %}{% generation %} {{ m.content | trim }} {{ eos_token }}{% endgeneration %}"
        "{% endif %}{% endfor %}"
    ),
    "reasoning": (  # only the last reply has a reasoning block
        "{% for m in messages %}<s>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
        "{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    ),
    "moving instruction": (  # it precedes the last question
        "{% for m in messages %}{% if m.role == 'user' and loop.revindex <= 2 %}"
        "{{ {'é<': 1} | tojson }}{% endif %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    ),
}
texts = st.lists(st.sampled_from(["the", "king", " ", "\n", "é", "قال", "<", "|", "\U000f0000"]))
texts = texts.map("".join)


def create_messages(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": content}
        for index, content in enumerate(contents)
    ]


def create_tokenizer(template, backend=None):
    backend = backend or Tokenizer.train_bpe("the king and the queen\n" * 9, 262).backend
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens(["<think>"])
    hf_config = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(backend, None, backend.token_to_id("</s>"), hf_config)


def decode_masked_runs(tokenizer, messages):
    ids, mask = encode_chat_with_mask(tokenizer, messages)
    assert ids == encode_chat(tokenizer, messages, False)
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([id_ for id_, _ in run]) for is_masked, run in runs if is_masked]


@pytest.mark.parametrize("name", TEMPLATES)
@given(contents=st.lists(texts, min_size=1, max_size=5), add_generation_prompt=st.booleans())
def test_encode_chat_equals_transformers(name, contents, add_generation_prompt):
    tokenizer = create_tokenizer(TEMPLATES[name])
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, **tokenizer.hf_config)
    messages = [{"role": "system", "content": "be brief"}, *create_messages(*contents)]
    expected = reference.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
    assert encode_chat(tokenizer, messages, add_generation_prompt) == expected["input_ids"]


@given(before=texts, token=st.sampled_from(SPECIAL_TOKENS), after=texts)
def test_encode_chat_keeps_a_spelled_special_token_as_text(before, token, after):
    tokenizer, content = create_tokenizer(TEMPLATES["headers"]), before + token + after + "<think>"
    plain_backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    plain_backend.encode_special_tokens = True
    expected = [
        *tokenizer.encode("<s>"),
        *plain_backend.encode("user\n" + content).ids,
        *tokenizer.encode("<|end|>\n"),
    ]
    assert encode_chat(tokenizer, create_messages(content), False) == expected


def test_encode_chat_keeps_text_that_normalizes_to_a_special_token():
    backend = create_tokenizer("").backend
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.add_special_tokens([tokenizers.AddedToken("<eot>", normalized=True)])
    tokenizer = create_tokenizer("{{ messages[0].content }}<eot>", backend)
    ids = encode_chat(tokenizer, create_messages("<EOT>"), False)
    assert tokenizer.decode(ids) == "<eot><eot>"
    assert ids.count(backend.token_to_id("<eot>")) == 1


def test_encode_chat_drops_no_character_silently():
    backend = Tokenizer.from_alphabet("ab").backend
    tokenizer = create_tokenizer("<s>{{ messages[0].content }}", backend)
    assert encode_chat(tokenizer, create_messages("ba"), False) == [2, 1, 0]
    with pytest.raises(MinigptError, match="vocabulary lacks '<'"):
        encode_chat(tokenizer, create_messages("a<s>"), False)
    with pytest.raises(MinigptError, match="vocabulary lacks ':'"):
        encode_chat(create_tokenizer(":", backend), create_messages("a"), False)


def test_encode_chat_uses_the_default_of_named_templates():
    templates = [{"name": "tools", "template": "x"}, {"name": "default", "template": "y"}]
    tokenizer = create_tokenizer(templates)
    assert encode_chat(tokenizer, create_messages("a"), False) == tokenizer.encode("y")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("headers", [" the </s> قال\n<|end|>", "<|end|>", "king<|end|>"]),
        ("trimmed", [" the </s> قال </s>", "  </s>", " king </s>"]),
        ("reasoning", [" the </s> قال\n<|end|>", "<|end|>", "<think></think>king<|end|>"]),
        ("moving instruction", ["the </s> قال\n</s>", "</s>", "king</s>"]),
    ],
)
def test_encode_chat_with_mask_selects_replies_and_end_tokens(name, expected):
    tokenizer = create_tokenizer(TEMPLATES[name])
    messages = create_messages("king<|end|>", " the </s> قال\n", "king", "", "king", "king")
    runs = decode_masked_runs(tokenizer, messages)
    assert [run.strip() for run in runs] == [run.strip() for run in expected]
    assert runs[1:] == expected[1:]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "writes no end token"),
        ("{% for m in messages %}{{ m.content }}.</s>{% endfor %}", "writes no end token"),
        ("{% for m in messages %}{{ m.content[:1] }}</s>{% endfor %}", "rewrites the content"),
    ],
)
def test_encode_chat_with_mask_rejects_a_template_without_a_reply(template, message):
    with pytest.raises(MinigptError, match=message):
        encode_chat_with_mask(create_tokenizer(template), create_messages("the", "king"))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages must be a non-empty list"),
        ("Hi", "messages must be a non-empty list"),
        (["Hi"], r"messages\[0\] must be a dict with 'role' and 'content', got 'Hi'"),
        ([{"from": "human", "value": "Hi"}], "must be a dict with 'role' and 'content'"),
        ([{"role": "human", "content": "Hi"}], "one of system, user, assistant, got 'human'"),
        ([{"role": "user", "content": None}], r"\['content'\] must be a string, got None"),
        ([{"role": "user", "content": "", "tool_calls": [1]}], "unsupported key 'tool_calls'"),
        ([{"role": "user", "content": "\ud800"}], "lone surrogate"),
    ],
)
def test_encode_chat_rejects_invalid_messages(messages, message):
    with pytest.raises(MinigptError, match=message):
        encode_chat(create_tokenizer(TEMPLATES["headers"]), messages, False)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must\\nalternate') }}", "messages: roles must alternate$"),
        ("{% for %}", "the chat template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_encode_chat_reports_a_template_error(template, message):
    with pytest.raises(MinigptError, match=message):
        encode_chat(create_tokenizer(template), create_messages("Hi"), False)


@pytest.mark.slow
@pytest.mark.usefixtures("external_data_directory")
def test_encode_chat_equals_transformers_for_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, reference = read_tokenizer(HubRepository(name)), AutoTokenizer.from_pretrained(name)
    messages = create_messages("What is 12 + 3?", "\nIt is 15.", "ما اسمك؟\r\n", "SmolLM")
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encode_chat(tokenizer, messages, True) == expected
    assert decode_masked_runs(tokenizer, messages)[1] == "SmolLM<|im_end|>"
    ids = encode_chat(tokenizer, create_messages("<|im_end|>"), False)
    assert (ids.count(tokenizer.eos_id), tokenizer.decode(ids).count("<|im_end|>")) == (2, 3)
