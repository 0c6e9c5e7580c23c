"""The ablations, and the training run of one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import minigpt
from minigpt import GPT, GPTConfig, LanguageModel, Recipe
from minigpt.models import PRESETS
from minigpt.training import Diverged, Evaluation, Event, Sample, Started
from tools.experiments import variants

MINI = PRESETS["mini"]
TOKENS_PER_STEP = 1024  # for every context length
EVALUATION_COUNT = 10  # in a run of `steps` steps

# Muon makes a few hundred steps sufficient. The standard initialization has no positional
# structure, and there is no dropout or weight decay, so nothing masks the effect of an ablation.
RECIPE = Recipe(
    lr=4e-3,
    beta2=0.95,
    weight_decay=0.0,
    muon_ratio=2.5,
    momentum=0.9,
    warmup=20,
    cooldown=0.6,
    schedule="linear",
    floor=0.0,
)
HIGH_LR_RECIPE = replace(RECIPE, lr=30 * RECIPE.lr, warmup=0, clip=math.inf)


@dataclass(frozen=True)
class Ablation:
    config_overrides: frozendict[str, Any] = frozendict()  # of the `mini` preset
    modify_model: Callable[[GPT], None] | None = None
    recipe: Recipe = RECIPE
    step_multiplier: int = 1

    def create_model(self, vocab_size: int, seed: int = 0) -> GPT:
        config = replace(MINI.create_config("gpt2", vocab_size), **self.config_overrides)
        model = GPT(cast(GPTConfig, config), seed)
        if self.modify_model:
            self.modify_model(model)
        return model

    @property
    def batch_size(self) -> int:
        return TOKENS_PER_STEP // int(self.config_overrides.get("n_positions", MINI.context))


BASELINE = "unchanged"
ABLATIONS = frozendict(
    {
        BASELINE: Ablation(),
        "no-mask": Ablation(modify_model=variants.remove_causal_mask),
        "no-scaling": Ablation(frozendict(scale_attn_weights=False)),
        "no-positions": Ablation(modify_model=variants.remove_position_embedding),
        "high-rate": Ablation(recipe=HIGH_LR_RECIPE),
        "post-ln": Ablation(modify_model=variants.convert_to_post_norm),
        "no-residuals": Ablation(modify_model=variants.remove_residual_connections),
        "untied-head": Ablation(frozendict(tie_word_embeddings=False)),
        "one-head": Ablation(frozendict(n_head=1)),
        "1-layer": Ablation(frozendict(n_layer=1)),
        "8-layers": Ablation(frozendict(n_layer=8)),
        "context-4": Ablation(frozendict(n_positions=4)),
        "context-128": Ablation(frozendict(n_positions=128)),
        "twice-as-long": Ablation(step_multiplier=2),
    }
)


@dataclass(frozen=True)
class AblationResult:
    parameter_count: int
    evaluations: list[Evaluation]
    sample: str  # the last text that the run generated
    lm: LanguageModel | None  # None if training diverged


def train_ablation(
    ablation: Ablation, corpus_path: Path, output_directory: Path, steps: int, seed: int
) -> AblationResult:
    events: list[Event] = []
    try:
        lm = minigpt.train(
            corpus_path,
            out=output_directory,
            split="tail",  # as for the built-in corpora, of which this text is usually a prefix
            overwrite=True,
            model=lambda vocab_size: ablation.create_model(vocab_size, seed),
            recipe=ablation.recipe,
            steps=steps * ablation.step_multiplier,
            batch_size=ablation.batch_size,
            eval_every=math.ceil(steps / EVALUATION_COUNT),
            seed=seed,
            on_event=events.append,
        )
    except Diverged:  # a valid outcome of an ablation
        lm = None
    return AblationResult(
        parameter_count=next(event.parameters for event in events if isinstance(event, Started)),
        evaluations=[event for event in events if isinstance(event, Evaluation)],
        sample=next((event.text for event in reversed(events) if isinstance(event, Sample)), ""),
        lm=lm,
    )
