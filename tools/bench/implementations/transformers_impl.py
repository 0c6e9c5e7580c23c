"""Hugging Face transformers, with its KV cache and its default fused attention."""

from typing import Any

import torch
import transformers
from torch.nn import functional as F

from tools.bench.implementations import PreparedBenchmark
from tools.bench.shapes import BETAS, LR, WEIGHT_DECAY

transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


def _load_model(model_name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)


def prepare_loaded_step(
    model_name: str, batch: list[list[int]], bfloat16: bool = False, compiled: bool = False
) -> PreparedBenchmark:
    """A step with fused AdamW on ids [B, T + 1]. The output is the losses of the first two."""
    model, tokens = _load_model(model_name).train(), torch.tensor(batch)
    ids, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, LR, BETAS, weight_decay=WEIGHT_DECAY, fused=True)

    def compute_loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return F.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), targets)

    loss_function: Any = torch.compile(compute_loss, dynamic=False) if compiled else compute_loss

    def run_step() -> list[float]:
        (loss := loss_function()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.item()]

    return PreparedBenchmark(run_step() + run_step(), run_step)


def prepare_generation(
    model_name: str, prompt_ids: list[list[int]], max_new_tokens: int
) -> PreparedBenchmark:
    """The output is the first three greedy tokens of the first prompt."""
    model, ids = _load_model(model_name), torch.tensor(prompt_ids)

    def generate_tokens(token_count: int = max_new_tokens) -> Any:
        mask = torch.ones_like(ids)
        return model.generate(
            ids, attention_mask=mask, max_new_tokens=token_count, do_sample=False, eos_token_id=None
        )

    return PreparedBenchmark(generate_tokens(3)[0, -3:].tolist(), generate_tokens)


def prepare_scoring(model_name: str, ids: list[int]) -> PreparedBenchmark:
    """Score windows that overlap by half, and apply the head only at the scored positions."""
    model, tokens = _load_model(model_name), torch.tensor(ids)
    context_length = model.config.n_positions

    @torch.inference_mode()
    def compute_loss() -> list[float]:
        total_loss, start, scored_count = 0.0, 0, 0
        while scored_count < len(ids) - 1:
            window = tokens[start : start + context_length + 1]
            new_count = start + len(window) - 1 - scored_count
            logits = model(window[None, :-1], use_cache=False, logits_to_keep=new_count).logits[0]
            total_loss += F.cross_entropy(logits, window[-new_count:], reduction="sum").item()
            start, scored_count = start + context_length // 2, scored_count + new_count
        return [total_loss / scored_count]

    return PreparedBenchmark(compute_loss(), compute_loss)
