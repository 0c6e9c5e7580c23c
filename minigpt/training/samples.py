"""The samples that a run generates: a text, or answers to held-out prompts."""

import logging
import re
from itertools import islice

from minigpt.errors import MinigptError
from minigpt.language_model import LanguageModel
from minigpt.models import CausalLM
from minigpt.text import END_OF_TEXT
from minigpt.training.data import Dataset, Splits
from minigpt.training.events import Sample
from minigpt.training.sft_data import ExampleSplits
from minigpt.training.state import TrainState

logger = logging.getLogger(__name__)

SAMPLE_PERCENTAGES = (0, 10, 40, 100)
SAMPLE_LENGTH = 240  # characters
PROMPT_TOKEN_COUNT = 24
ANSWER_COUNT = 4
MAX_ANSWER_TOKENS = 96
_CHARACTER_PATTERN = re.compile(f"{re.escape(END_OF_TEXT)}|.", re.DOTALL)  # a marker counts as one


def generate_samples(state: TrainState, splits: Splits, dataset: Dataset) -> list[Sample]:
    """Generate deterministically, so that the samples of a run differ only by the weights."""
    if not hasattr(state.model, "forward"):
        return []
    lm, step = state.create_language_model(state.model.eval()), state.metrics.step
    try:
        if isinstance(splits, ExampleSplits):
            return _answer_prompts(lm, splits, step)
        # Without a prompt, a fine-tuned model would write in the style of its pretraining corpus.
        prompt_ids = dataset.preview_ids[: PROMPT_TOKEN_COUNT if state.config.init else 0]
        prompt = lm.tokenizer.decode(prompt_ids)
        return [Sample(step, _continue_text(lm, prompt), prompt)]
    except Exception as error:
        # After NaN logits, the next step raises `Diverged`. And if a custom module has a `loss`,
        # its `forward` need not map ids to logits.
        if isinstance(state.model, CausalLM) and not isinstance(error, MinigptError):
            raise
        logger.warning("no sample at step %d: %s", step, error)
        return []
    finally:
        state.model.train()


def _continue_text(lm: LanguageModel, prompt: str) -> str:
    characters: list[str] = []
    for delta in lm.stream(
        prompt,
        max_new_tokens=4 * SAMPLE_LENGTH,  # a character can take four tokens
        temperature=0.8,
        seed=0,
        stop_at_eos=False,
        window_hop=max(lm.context // 4, 1),  # faster than a hop of 1
    ):
        characters += _CHARACTER_PATTERN.findall(delta)
        if len(characters) >= SAMPLE_LENGTH:
            break
    return "".join(characters[:SAMPLE_LENGTH])


def _answer_prompts(lm: LanguageModel, splits: ExampleSplits, step: int) -> list[Sample]:
    """Answer evenly spaced validation prompts greedily. Prefer those that training lacks."""
    trained_prompts = {example.prompt for example in splits.train}
    by_prompt = {example.prompt: example for example in splits.val}
    examples = [e for e in by_prompt.values() if e.prompt not in trained_prompts]
    examples = examples or list(by_prompt.values())
    samples = []
    for example in islice(examples[:: max(len(examples) // ANSWER_COUNT, 1)], ANSWER_COUNT):
        prompt, expected = example.prompt, example.completion
        limit = min(2 * len(lm.tokenizer.backend.encode(expected)) + 16, MAX_ANSWER_TOKENS)
        if isinstance(prompt, str):
            stream = lm.stream(prompt, max_new_tokens=limit, temperature=0)
        else:
            stream = lm.chat(prompt, stream=True, max_new_tokens=limit, temperature=0)
        text = "".join(stream)
        text += "…" if stream.tokens == limit else ""
        samples.append(Sample(step, text, example.format_prompt(), expected))
    return samples
