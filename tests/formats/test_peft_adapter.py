"""LoRA adapters against PEFT: its files in minigpt, and minigpt's files and gradients in it."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import minigpt
from minigpt import LanguageModel, nn
from minigpt.formats.peft_adapter import write_adapter
from minigpt.models import PRESETS, create_model
from minigpt.text import Example, Tokenizer
from minigpt.training import TrainingConfig
from minigpt.training.batches import select_micro_batches
from minigpt.training.sft_data import ExampleSplits, tokenize_examples
from minigpt.verify.self_test import perturb_weights
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import assert_same_logits, compute_logits, edit_json, edit_tensors
from tests.text.samples import PROSE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.fixture(params=["gpt2", "llama"])
def base_path(request, tmp_path):
    tokenizer = Tokenizer.characters(PROSE, end_of_text=True)
    config = PRESETS["mini"].create_config(request.param, tokenizer.vocab_size, layers=2, width=16)
    LanguageModel(perturb_weights(create_model(config)), tokenizer).save(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def adapter_path(directory, tmp_path):
    write_adapter(tmp_path / "adapter", create_adapted_model(directory), str(directory))
    return tmp_path / "adapter"


def create_adapted_model(base_path):
    model, generator = nn.add_lora(minigpt.load(base_path).model, 3, 7), np.random.default_rng(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data[...] = generator.normal(0, 0.05, parameter.shape)
    return model


def load_reference(base_path):
    return transformers.AutoModelForCausalLM.from_pretrained(base_path, dtype=torch.float32)


def compute_reference_logits(model):
    return model.eval()(torch.tensor([IDS])).logits[0].detach().numpy()


def assert_same_gradients_as_peft(base_path, examples, tmp_path):
    """PEFT gets one padded batch with an attention mask, and minigpt its own micro-batches."""
    model, tokenizer = create_adapted_model(base_path), minigpt.load(base_path).tokenizer
    dataset = tokenize_examples(ExampleSplits("", examples, examples, None), tokenizer)
    batches = dataset.get_batches(TrainingConfig(steps=1, context=64, batch_size=9), step=0)
    assert len(batches) > 1
    loss = 0.0
    for ids, targets, _, weight in select_micro_batches(batches, [slice(0, 1), slice(1, 9)]):
        (micro_batch_loss := model.loss(ids, targets)).backward(weight)
        loss += weight * micro_batch_loss.item()

    write_adapter(tmp_path / "adapter", model, str(base_path))
    reference = peft.PeftModel.from_pretrained(
        load_reference(base_path), tmp_path / "adapter", is_trainable=True
    ).eval()
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(base_path)
    rows, labels = [], []
    for example in examples:
        if isinstance(example.prompt, str):
            prompt_ids = reference_tokenizer.encode(example.prompt)
        else:
            prompt_ids = reference_tokenizer.apply_chat_template(
                list(map(dict, example.prompt)), add_generation_prompt=True, return_dict=False
            )
        answer_ids = [
            *reference_tokenizer.encode(example.completion),
            reference_tokenizer.eos_token_id,
        ]
        rows.append(torch.tensor(prompt_ids + answer_ids))
        labels.append(torch.tensor([-100] * len(prompt_ids) + answer_ids))
    pad = torch.nn.utils.rnn.pad_sequence
    mask, padded_labels = pad(list(map(torch.ones_like, rows)), True), pad(labels, True, -100)
    output = reference(pad(rows, True), attention_mask=mask, labels=padded_labels)
    assert loss == pytest.approx(output.loss.item(), rel=1e-5)

    # PyTorch's float32 softmax over 49,152 logits is biased enough to exceed the bound below.
    logits = output.logits[:, :-1].double()
    torch.nn.functional.cross_entropy(logits.mT, padded_labels[:, 1:]).backward()
    expected_grads = {
        name.split(".", 3)[3].removesuffix(".default.weight"): parameter.grad.numpy().T
        for name, parameter in reference.named_parameters()
        if parameter.requires_grad
    }
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert grads.keys() == expected_grads.keys()
    for name, expected in expected_grads.items():
        assert np.abs(grads[name] - expected).max() <= 2e-4 * np.abs(expected).max(), name


PAIRS = [
    ("The dog", " ran to the river."),
    ("The cat", " does."),
    ("It's 1,024 steps there; the dog", " doesn't mind"),
    ("The river ran to the sea", "."),
]


def test_masked_loss_and_gradients_equal_peft(backend, base_path, tmp_path):
    assert_same_gradients_as_peft(base_path, [Example(*pair) for pair in PAIRS], tmp_path)


@pytest.mark.slow
def test_masked_loss_and_gradients_equal_peft_on_smollm2(external_data_directory, tmp_path):
    examples = [Example(({"role": "user", "content": p},), c.strip()) for p, c in PAIRS]
    examples.append(Example(({"role": "user", "content": PROSE[:110]},), "A dog."))
    assert_same_gradients_as_peft("HuggingFaceTB/SmolLM2-135M-Instruct", examples, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3},
        {"target_modules": ["c_proj", "down_proj"], "layers_to_transform": [1], "bias": "all"},
        {"rank_pattern": {r"0\..*": 2}, "alpha_pattern": {"c_attn|v_proj": 5}},
        {"target_modules": ["wte", "embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "ln_f", "norm"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_load_equals_peft_on_its_adapter(base_path, tmp_path, options):
    torch.manual_seed(0)
    reference = peft.get_peft_model(load_reference(base_path), peft.LoraConfig(r=4, **options))
    for parameter in reference.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path / "adapter")
    logits = compute_logits(minigpt.load(tmp_path / "adapter"), IDS)
    assert_same_logits(logits, compute_reference_logits(reference))
    assert np.abs(logits - compute_logits(minigpt.load(base_path), IDS)).max() > 0.01


def test_write_adapter_opens_in_peft_transformers_and_minigpt(base_path, tmp_path):
    model, path = create_adapted_model(base_path), tmp_path / "adapter"
    write_adapter(path, model, str(base_path))
    expected = model([IDS]).data[0]
    for reference in peft.AutoPeftModelForCausalLM.from_pretrained(path), load_reference(path):
        assert_same_logits(compute_reference_logits(reference), expected)
    np.testing.assert_equal(
        minigpt.load(path).model.state_dict(), nn.merge_lora(model).state_dict()
    )
    assert_same_logits(compute_logits(minigpt.load(path, "float16"), IDS), expected, 5e-3)


def test_load_applies_adapter_to_model_in_same_directory(adapter_path, directory):
    expected = compute_logits(minigpt.load(adapter_path), IDS)
    shutil.copytree(adapter_path, directory, dirs_exist_ok=True)
    np.testing.assert_equal(compute_logits(minigpt.load(directory), IDS), expected)


def test_load_takes_base_that_has_moved(adapter_path, directory, tmp_path):
    expected = compute_logits(minigpt.load(adapter_path), IDS)
    moved = directory.rename(tmp_path / "moved")
    with raises_minigpt_error("cannot open the base model", str(directory)):
        minigpt.load(adapter_path)
    np.testing.assert_equal(compute_logits(minigpt.load(adapter_path, base=moved), IDS), expected)
    with raises_minigpt_error("not an adapter"):
        minigpt.load(moved, base=moved)


def test_load_rejects_base_that_has_changed(adapter_path, lm, directory):
    perturb_weights(lm.model)
    lm.save(directory, overwrite=True)
    with raises_minigpt_error("has changed since the adapter", "base="):
        minigpt.load(adapter_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"future_variant": {"a": 1}}, "future_variant"),
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"r": 4}, "has shape"),
        ({"r": "3"}, "r must be an integer"),
        ({"lora_alpha": None}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "adapter_config.json"),
    ],
)
def test_load_rejects_unsupported_adapter(adapter_path, changes, message):
    edit_json(adapter_path / "adapter_config.json", **changes)
    with raises_minigpt_error(message):
        minigpt.load(adapter_path)


def test_load_rejects_adapter_that_is_its_own_base(adapter_path):
    edit_json(adapter_path / "adapter_config.json", base_model_name_or_path=str(adapter_path))
    with raises_minigpt_error("its own base model"):
        minigpt.load(adapter_path)


@pytest.mark.parametrize("name", ["h.9.mlp.c_fc.lora_A.weight", "h.0.mlp.c_fc.lora_B.bias"])
def test_load_rejects_tensor_that_it_would_ignore(adapter_path, name):
    changes = {f"base_model.model.transformer.{name}": np.zeros((3, 16), np.float32)}
    edit_tensors(adapter_path / "adapter_model.safetensors", changes)
    with raises_minigpt_error(name, "adapts no weight"):
        minigpt.load(adapter_path)
