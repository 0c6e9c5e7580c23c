"""`lm.chat`, `Conversation` and `minigpt chat`."""

import os
import select
import signal
import subprocess
import sys
from itertools import islice
lazy import pty
lazy import termios

import pytest
from typer.testing import CliRunner
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

from minigpt import LanguageModel, MinigptError, load
from minigpt.cli import app
from minigpt.generation import Conversation
from minigpt.models import KVCache
from minigpt.text import Tokenizer, encode_chat
from tests.generation.models import ALPHABET, ScriptedGPT, make_random_lm, record_inputs

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SYSTEM_MESSAGE = {"role": "system", "content": "big"}
OPTIONS = {"max_new_tokens": 6, "seed": 0}


def make_tokenizer(alphabet=ALPHABET):
    """The template's end token is not in `eos_ids`, as in some base models."""
    backend = Tokenizer.characters(alphabet).backend
    backend.add_special_tokens(["<system>", "<user>", "<assistant>", "<end>"])
    return Tokenizer(backend, hf_config={"chat_template": TEMPLATE})


def make_chat_lm(context_length=128, dtype="float64", alphabet=ALPHABET):
    """It generates no special token, so each reply has `max_new_tokens` characters."""
    tokenizer = make_tokenizer(alphabet)
    model = make_random_lm(context_length, dtype=dtype, vocab_size=tokenizer.vocab_size).model
    model.ln_f.weight.data[0], model.ln_f.bias.data[0] = 0, 1
    model.wte.weight.data[-4:, 0] = -100
    return LanguageModel(model, tokenizer)


def create_messages(*contents):
    roles = ("user", "assistant") * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def test_chat_continues_the_rendered_template():
    lm, messages = make_chat_lm(), [SYSTEM_MESSAGE, *create_messages("ab", "c", "de")]
    prompt = "<system>big<end><user>ab<end><assistant>c<end><user>de<end><assistant>"
    expected = lm.generate(prompt, top_k=4, **OPTIONS)
    assert lm.chat(messages, top_k=4, **OPTIONS) == expected
    assert list(lm.chat(messages, stream=True, top_k=4, **OPTIONS)) == list(expected)
    assert lm.chat(messages, max_new_tokens=0) == ""
    assert len(messages) == 4


def test_chat_stops_at_the_end_token_of_the_template():
    tokenizer = make_tokenizer()
    script = tokenizer.encode("aaabc<end>d")  # the prompt has four tokens
    lm = LanguageModel(ScriptedGPT(tokenizer.vocab_size, script), tokenizer)
    stream = lm.chat(create_messages("a"), stream=True)
    assert (list(stream), stream.finish_reason) == (["b", "c"], "stop")
    assert lm.chat(create_messages("a"), stop="c") == "b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_hop": 2}, "remove window_hop"),
        ({"top_p": 2}, "top_p must be"),
        ({"system": "a"}, "unknown option 'system'"),
        ({"draft": "int4"}, "draft must be"),
        ({"stream": "yes"}, "stream must be"),
        ({"messages": "a"}, "messages must be"),
        ({"messages": create_messages("a" * 126)}, "129 tokens .* context length is 128"),
    ],
)
def test_chat_rejects_invalid_arguments_at_call_time(options, message):
    with pytest.raises(MinigptError, match=message):
        make_chat_lm().chat(**{"messages": create_messages("a"), "stream": True} | options)


def test_chat_rejects_a_model_without_a_template():
    lm = make_random_lm()
    with pytest.raises(MinigptError, match="no chat template; use generate"):
        LanguageModel(lm.model, lm.tokenizer).chat(create_messages("a"))


def test_conversation_prefills_only_the_new_tokens(monkeypatch):
    lm = make_chat_lm()
    conversation, inputs = Conversation(lm, **OPTIONS), record_inputs(monkeypatch, lm.model)
    reply = "".join(conversation.send("abc"))
    inputs.clear()
    second_reply = "".join(conversation.send("de"))
    assert lm.tokenizer.decode(inputs[0][0]) == reply[-1] + "<end><user>de<end><assistant>"
    assert [ids.size for ids in inputs[1:]] == [1] * 5
    assert conversation.messages == create_messages("abc", reply, "de", second_reply)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"draft": "int8"}], ids=str)
def test_conversation_equals_chat_after_interruptions_and_edits(low_draft_cost, options):
    lm = make_chat_lm(dtype="float32")
    conversation = Conversation(lm, [SYSTEM_MESSAGE], **OPTIONS, **options)
    for turn, token_count in enumerate([6, 2, 6, 3, 1, 6, 6]):
        if turn == 3:
            conversation.messages[1] = {"role": "user", "content": "hig"}
        if turn == 6:
            del conversation.messages[-2:]  # asks the same again
        reply = "".join(islice(conversation.send("abc"), token_count))
        *history, last_message = conversation.messages
        assert reply == last_message["content"] == lm.chat(history, **OPTIONS)[:token_count]


def test_conversation_ends_an_unfinished_reply_when_the_next_starts():
    conversation = Conversation(make_chat_lm(), **OPTIONS)
    first_stream = conversation.send("a")
    next(first_stream)
    conversation.send("b")
    assert list(first_stream) == []


def test_conversation_recovers_from_an_interrupted_prefill(monkeypatch):
    lm, add_layer = make_chat_lm(), KVCache._add_layer
    conversation = Conversation(lm, **OPTIONS)

    def interrupt_allocation(cache, k):
        add_layer(cache, k)
        cache._storage.values.pop()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "_add_layer", interrupt_allocation)
        with pytest.raises(KeyboardInterrupt):
            next(conversation.send("a"))
    assert conversation.messages == []
    assert "".join(conversation.send("b")) == lm.chat(create_messages("b"), **OPTIONS)


def test_conversation_drops_the_oldest_turns_when_the_context_is_full(caplog):
    lm = make_chat_lm(96)
    conversation, history, turn_counts = Conversation(lm, [SYSTEM_MESSAGE], **OPTIONS), [], []
    for text in ALPHABET[2:] + "abc":
        history += create_messages(text, "".join(conversation.send(text)))
        system_message, *kept = conversation.messages
        assert (system_message, kept) == (SYSTEM_MESSAGE, history[-len(kept) :])
        assert history[-1]["content"] == lm.chat(conversation.messages[:-1], **OPTIONS)
        assert len(history[-1]["content"]) == 6
        turn_counts.append(len(kept) // 2)
    # A turn has 11 tokens. After a drop, the cache serves several turns before the next one.
    assert turn_counts == [1, 2, 3, 4, 5, 6, 7, 8, 6, 7, 8, 6]
    assert caplog.messages == ["the context is full; dropped the 6 oldest messages"] * 2


def test_conversation_ends_a_reply_at_the_context_length():
    lm = make_chat_lm(16)
    conversation = Conversation(lm, create_messages("a", "b"))
    stream = conversation.send("abcdefghi")
    assert (len("".join(stream)), stream.finish_reason) == (5, "length")
    assert len(encode_chat(lm.tokenizer, conversation.messages[:-1], True)) == 12


@pytest.mark.slow
@pytest.mark.usefixtures("external_data_directory")
def test_conversation_equals_transformers_for_three_greedy_turns_of_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer, expected = AutoTokenizer.from_pretrained(name), []
    conversation = Conversation(load(name), temperature=0, max_new_tokens=40)
    for text in "What is the capital of France?", "And of Egypt?", "Describe both in a poem.":
        expected.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(
            expected, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0]
        reply = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        expected.append({"role": "assistant", "content": reply})
        assert "".join(conversation.send(text)) == reply
    assert conversation.messages == expected


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat") / "model"
    make_chat_lm(20_000, "float32", alphabet="\nabcdefghi\x1b").save(directory)
    return str(directory)


def test_chat_command_replies_to_each_piped_line(model_directory):
    args = [model_directory, "--system=big", "--seed=0", "--max-new-tokens=30", "--temperature=9"]
    piped = "\N{BYTE ORDER MARK}ab\r\n\r\ncd".encode()
    result = CliRunner().invoke(app, ["chat", *args], input=piped, catch_exceptions=False)
    conversation = Conversation(
        load(model_directory), [SYSTEM_MESSAGE], seed=0, max_new_tokens=30, temperature=9
    )
    expected = "".join("".join(conversation.send(text)) + "\n" for text in ("ab", "cd"))
    assert "\x1b" in expected
    assert result.stdout == expected.replace("\x1b", "\\x1b")
    assert result.stderr == "the reply reached --max-new-tokens\n" * 2


@pytest.mark.parametrize(("interrupted_texts", "exit_code"), [("a", 0), ("ab", 130)])
def test_chat_command_with_piped_input_exits_on_a_double_interrupt(
    model_directory, monkeypatch, interrupted_texts, exit_code
):
    send, texts = Conversation.send, []

    def send_or_interrupt(conversation, text):
        texts.append(text)
        if text in interrupted_texts:
            raise KeyboardInterrupt
        return send(conversation, text)

    monkeypatch.setattr(Conversation, "send", send_or_interrupt)
    monkeypatch.setattr("minigpt.cli.chat.monotonic", lambda: 0)
    result = CliRunner().invoke(
        app, ["chat", model_directory, "--max-new-tokens=1"], input="a\nb\nc"
    )
    assert (result.exit_code, len(texts)) == (exit_code, 2 if exit_code else 3)


def read_until(descriptor, marker):
    output = b""
    while marker.encode() not in output:
        assert select.select([descriptor], [], [], 120)[0], output
        output += os.read(descriptor, 1)
    return output.decode()


@pytest.mark.slow
@pytest.mark.posix
def test_chat_command_in_a_terminal_edits_lines_and_survives_errors_and_ctrl_c(
    model_directory, child_env
):
    terminal, child_terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "minigpt",
        "chat",
        model_directory,
        "--seed=0",
        "--max-new-tokens=15000",
    ]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], child_terminal)
    env = child_env | {"MINIGPT_BACKEND": "numpy", "TERM": "xterm"}

    def type_line(keys):
        while termios.tcgetattr(terminal)[3] & termios.ICANON:  # until the line editor reads
            select.select([], [], [], 0.01)
        os.write(terminal, keys)

    def restore_sigint():  # a shell ignores it in a background job, and children inherit that
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, env=env, preexec_fn=restore_sigint, **streams) as process:
        try:
            read_until(terminal, ">>> ")
            type_line(b"Q\r")
            read_until(terminal, "minigpt: the model's vocabulary lacks 'Q'")
            read_until(terminal, ">>> ")
            type_line(b"bQ\x7f\\\x01a\r")  # Backspace, then Ctrl-A for the start of the line
            read_until(terminal, "... ")
            type_line(b"c\r")
            reply = load(model_directory).chat(create_messages("ab\nc"), seed=0, max_new_tokens=20)
            read_until(terminal, reply.replace("\x1b", "\\x1b").replace("\n", "\r\n"))
            process.send_signal(signal.SIGINT)
            assert "reached" not in read_until(terminal, ">>> ")
            type_line(b"\x04")  # Ctrl-D
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()
            os.close(terminal)
            os.close(child_terminal)
