import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import minigpt
from minigpt import GPT, GPTConfig, MinigptError, Recipe, no_grad, optim
from minigpt.models import PRESETS
from minigpt.report import compute_attention_maps
from minigpt.text import Tokenizer
from minigpt.training import Baseline, Evaluation, TrainingConfig
from minigpt.training.baselines import MLP
from minigpt.training.data import TokenDataset
from minigpt.training.recipes import RECIPES, select_recipe
from tests.conftest import ROOT

MINI = GPTConfig(39)
MUTANABBI = {"steps": 2500, "train_token_count": 257_193}


def make_recipe(name="tuned", config=MINI, batch_size=32, **overrides):
    sizes = {"hidden_size": config.n_embd, "tokens_per_step": batch_size * config.n_positions}
    return select_recipe(name, **sizes, **(MUTANABBI | overrides))


def make_initialized_model(name, config):
    model = GPT(config)
    make_recipe(name, config).initialize(model, seed=0)
    return model


def collect_events(event_type, corpus, out, **options):
    events = []
    minigpt.train(corpus, out, on_event=events.append, **options)
    return [event for event in events if isinstance(event, event_type)]


def test_classic_matches_published_recipe():
    recipe = make_recipe("classic")
    lrs = [recipe.get_lr(step, 2500) for step in (0, 49, 99, 100, 700, 1300, 2500)]
    quarter = 1e-4 + 9e-4 * (1 + math.cos(math.pi / 4)) / 2
    assert lrs == pytest.approx([1e-5, 5e-4, 1e-3, 1e-3, quarter, 5.5e-4, 1e-4])
    assert (recipe.clip, recipe.dropout, recipe.windows) == (1, 0, "random")
    model = make_initialized_model("classic", MINI)
    np.testing.assert_equal(model.state_dict(), GPT(MINI).state_dict())
    (adamw,) = recipe.optimizers(model)
    for group in adamw.param_groups:
        assert group["betas"] == (0.9, 0.99)
        assert all(group["weight_decay"] == 0.1 * (p.data.ndim == 2) for p in group["params"])


def test_get_lr_linear_schedule():
    recipe = Recipe(lr=4, warmup=2, cooldown=0.5, schedule="linear", floor=0)
    assert [recipe.get_lr(step, 10) for step in range(10)] == [2, 4, 4, 4, 4, 4, 4, 3, 2, 1]


def test_optimizers_give_block_matrices_to_muon():
    recipe, model = make_recipe(lr=0.005), GPT(replace(MINI, tie_word_embeddings=False))
    adamw, muon = optimizers = recipe.optimizers(model)
    assert isinstance(muon, optim.Muon)
    for name, parameter in model.named_parameters():
        is_block_matrix = name.startswith("h.") and parameter.data.ndim == 2
        assert (parameter in muon.state) == is_block_matrix == (parameter not in adamw.state)
    recipe.set_rates(optimizers, 1000, 2500)
    assert [g["lr"] for o in optimizers for g in o.param_groups] == [0.005, 0.005, 0.01]


def test_lr_scales_apply_by_the_end_of_a_name():
    lr_scales = {"wpe.weight": 0.25, "0.attn.c_attn.weight": 0.5}
    recipe, model = Recipe(lr=4, muon_ratio=2, warmup=2, lr_scales=lr_scales), GPT(MINI)
    optimizers = recipe.optimizers(model)
    recipe.set_rates(optimizers, 0, 10)
    lrs = {p: g["lr"] for o in optimizers for g in o.param_groups for p in g["params"]}
    assert [lrs[model.wte.weight], lrs[model.wpe.weight]] == [2, 0.5]
    assert [lrs[block.attn.c_attn.weight] for block in model.h] == [2, 4, 4, 4]
    with pytest.raises(MinigptError, match=r"lr_scales has 'attn\.weight', but no parameter"):
        Recipe(lr_scales={"attn.weight": 2}).optimizers(model)


@pytest.mark.parametrize(
    ("width", "steps", "expected_class"),
    [(96, 251, optim.WhitenedMuon), (96, 252, optim.Muon), (384, 100, optim.Muon)],
)
def test_tuned_whitens_a_small_model_for_up_to_two_epochs(width, steps, expected_class):
    config = GPTConfig(39, n_layer=1, n_embd=width)
    _, muon = make_recipe(config=config, steps=steps).optimizers(GPT(config))
    assert type(muon) is expected_class


def test_extended_run_resumes_after_whitening_ends(tmp_path):
    texts = [f"{i} squared is {i * i}" for i in range(200)]
    shape = {"layers": 1, "width": 16, "context": 16, "batch_size": 8}
    for steps, has_preconditioner in (20, True), (30, True), (70, False), (72, False):
        minigpt.train(texts, tmp_path, steps=steps, resume=True, **shape)
        names = load_file(tmp_path / "state.safetensors")
        assert any(name.endswith(".preconditioner") for name in names) == has_preconditioner


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("vocab_size", [39, 2000])
def test_initialize_gives_uniform_loss(name, preset, tied, vocab_size):
    layers = 1 if preset == "gpt2" else PRESETS[preset].layers  # twelve are slow
    config = PRESETS[preset].create_config("gpt2", vocab_size, layers=layers)
    config = replace(config, tie_word_embeddings=tied)
    ids = np.random.default_rng(0).integers(vocab_size, size=(8, 33))
    with no_grad():
        loss = make_initialized_model(name, config).loss(ids[:, :-1], ids[:, 1:]).item()
    assert loss == pytest.approx(math.log(vocab_size), abs=0.3)


@pytest.mark.parametrize(
    ("heads", "width", "context"), [(4, 96, 64), (4, 128, 128), (1, 96, 64), (3, 99, 37)]
)
def test_initialize_creates_previous_token_heads(heads, width, context):
    text = "the quick brown fox jumps over"
    tokenizer = Tokenizer.characters(text)
    model = make_initialized_model(
        "tuned", GPTConfig(tokenizer.vocab_size, context, 1, heads, width)
    )
    (maps,) = compute_attention_maps(model, tokenizer, tokenizer.encode_array(text)).weights
    for distance, weights in enumerate(maps, 1):
        assert np.diagonal(weights, -distance).mean() > 0.8


@given(*(st.integers(1, maximum) for maximum in (4, 9, 5)), st.booleans())
def test_initialize_accepts_any_shape(heads, head_size, context, tied):
    config = GPTConfig(3, context, 2, heads, heads * head_size, tie_word_embeddings=tied)
    ids = np.arange(context)[None] % 3
    assert make_initialized_model("tuned", config).loss(ids, ids).item() == pytest.approx(
        math.log(3)
    )


@given(*(st.integers(1, 10**power) for power in (7, 4, 9, 4)), st.booleans())
def test_tuned_lr_is_positive_and_bounded(steps, batch_size, tokens, width, is_finetuning):
    run = {"steps": steps, "batch_size": batch_size, "train_token_count": tokens}
    recipe = make_recipe(
        config=GPTConfig(39, n_head=1, n_embd=width), is_finetuning=is_finetuning, **run
    )
    assert all(0 < recipe.get_lr(step, steps) <= 0.03 for step in (0, steps // 2, steps - 1))
    assert recipe.dropout <= 0.4


def test_tuned_regularization_grows_with_epochs():
    long, usual, short = (
        make_recipe(train_token_count=tokens) for tokens in (2 * 10**6, 257_193, 20_000)
    )
    assert 0 == long.dropout < usual.dropout < short.dropout
    assert 0.1 == long.muon_decay < usual.muon_decay < short.muon_decay
    assert (usual.lr, usual.dropout) == (0.0084, 0.1)


@pytest.mark.parametrize(
    "overrides",
    [
        {"config": GPTConfig(39, n_embd=384)},
        {"batch_size": 8},
        {"steps": 40_000, "train_token_count": 10**8},
        {"train_token_count": 2500 * 2048 // 60},
    ],
    ids=["wide model", "small batch", "long run", "tiny text"],
)
def test_tuned_lr_halves(overrides):
    assert make_recipe(**overrides).lr == make_recipe().lr / 2


@pytest.mark.parametrize("config", [MINI, PRESETS["gpt2"].create_config("gpt2", 50257)])
def test_finetuning_recipe_has_low_lr(config):
    recipe = make_recipe(config=config, is_finetuning=True)
    assert (recipe.start, recipe.muon_ratio) == ("textbook", 0)
    assert recipe.lr < make_recipe(config=config).lr / 10


def test_select_recipe_applies_overrides():
    for name in "tuned", "classic", Recipe(dropout=0.5):
        assert make_recipe(name, lr=0.5, dropout=0.0) == replace(
            make_recipe(name), lr=0.5, dropout=0.0
        )


def test_initialize_skips_custom_model():
    model = MLP(5)
    make_recipe().initialize(model, seed=0)
    np.testing.assert_equal(model.state_dict(), MLP(5).state_dict())


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"lr": 0},
        {"lr": math.inf},
        {"lr": "0.1"},
        {"dropout": 1},
        {"clip": 0},
        {"warmup": -1},
        {"floor": 1.5},
        {"momentum": math.nan},
        {"schedule": "step"},
        {"windows": None},
        {"whitening": "yes"},
        {"lr_scales": 0.5},
    ],
)
def test_recipe_rejects_invalid_field(invalid_fields):
    with pytest.raises(MinigptError, match=f"^{next(iter(invalid_fields))} must be"):
        Recipe(**invalid_fields)


def test_even_sampling_covers_text_uniformly():
    dataset, config = (
        TokenDataset(np.arange(10_000), np.arange(0)),
        TrainingConfig(steps=1, context=10, batch_size=40),
    )
    ids = [dataset.get_batch(config, step, "even")[0] for step in range(100)]  # four epochs
    reads = np.bincount(np.ravel(ids))[10:-10]
    assert 2 <= reads.min() <= reads.max() <= 6
    assert not np.array_equal(ids[0], dataset.get_batch(replace(config, seed=1), 0, "even")[0])


def test_bundled_model_has_documented_loss(external_data_directory):
    lm, text = (
        minigpt.load(ROOT / "data/mutanabbi"),
        (external_data_directory / "corpora/mutanabbi.txt"),
    )
    ids = lm.tokenizer.encode_array(text.read_text("utf-8")[257_193:])
    with no_grad():
        loss = lm.model.loss(*TokenDataset(ids, ids).get_validation_batch(64, len(ids))).item()
    assert loss <= 1.95
    assert f"{loss:.3f}" in (ROOT / "data/mutanabbi/README.md").read_text("utf-8")


@pytest.mark.slow
def test_tuned_reaches_classic_loss_in_200_steps(external_data_directory, tmp_path):
    rows = collect_events(
        Evaluation,
        external_data_directory / "corpora/mutanabbi.txt",
        tmp_path,
        steps=200,
        split="tail",
    )
    assert rows[-1].val_loss <= 2.063


@pytest.mark.slow
def test_baselines_on_mutanabbi(external_data_directory, tmp_path):
    corpus = external_data_directory / "corpora/mutanabbi.txt"
    events = collect_events(Baseline, corpus, tmp_path, steps=1, baselines=True, split="tail")
    assert [event.val_loss for event in events] == pytest.approx([3.66, 2.62, 2.17], abs=0.02)


@pytest.mark.slow
def test_finetuning_learns_without_forgetting(external_data_directory, tmp_path):
    text = (external_data_directory / "corpora/mutanabbi.txt").read_text("utf-8")
    (tmp_path / "new.txt").write_text(text[:40_000].replace("*", "\n"), "utf-8")
    base = minigpt.load(ROOT / "data/mutanabbi")
    tuned = minigpt.train(
        tmp_path / "new.txt", tmp_path / "run", init=ROOT / "data/mutanabbi", steps=30
    )
    old = text[-3000:]
    new = old.replace("*", "\n")
    assert tuned.score(new).loss < base.score(new).loss - 0.1
    assert tuned.score(old).loss < base.score(old).loss + 0.3


def test_initialize_keeps_frozen_weights():
    model = GPT(MINI)
    model.wte.weight.requires_grad = False
    Recipe(start="quick").initialize(model, seed=0)
    np.testing.assert_equal(model.wte.weight.data, GPT(MINI).wte.weight.data)
    assert not model.ln_f.weight.data.any()


def test_initialize_rejects_model_without_standard_parameters():
    model = GPT(MINI)
    model.h[0].attn.c_attn = MLP(5)
    with pytest.raises(MinigptError, match=r"needs the parameter h\.0\.attn\.c_attn\.weight"):
        Recipe(start="quick").initialize(model, seed=0)
