"""PyTorch in its fastest form: fused attention, fused AdamW and optionally `torch.compile`."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from reference import TinyGPT
from tools.bench.implementations import PreparedBenchmark
from tools.bench.shapes import BETAS, LR, MINI, WEIGHT_DECAY, Shape

# The `classic` recipe
PEAK_LR, MIN_LR, WARMUP_STEPS, EVAL_INTERVAL = 1e-3, 1e-4, 100, 250


class _Model(NamedTuple):
    parameters: list[Tensor]
    compute_loss: Callable[[Tensor, Tensor], Tensor]  # (ids, targets)


def _create_model(shape: Shape, weights_path: str, bfloat16: bool, compiled: bool) -> _Model:
    weights = {
        name: (weight.T if name.startswith("h.") and weight.ndim == 2 else weight)
        .contiguous()
        .clone()
        .requires_grad_()
        for name, weight in load_file(weights_path).items()
    }

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def layer_norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, [shape.n_embd], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def compute_loss(ids: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            x = F.embedding(ids, weights["wte.weight"]) + weights["wpe.weight"]
            for block in (f"h.{layer}" for layer in range(shape.n_layer)):
                qkv = linear(layer_norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
                q, k, v = (
                    chunk.view(*ids.shape, shape.n_head, -1).transpose(1, 2)
                    for chunk in qkv.chunk(3, -1)
                )
                attn_output = F.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + linear(attn_output.transpose(1, 2).flatten(2), f"{block}.attn.c_proj")
                hidden = linear(layer_norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
                hidden = F.gelu(hidden, approximate="tanh" if shape.is_tied else "none")
                x = x + linear(hidden, f"{block}.mlp.c_proj")
            head = weights["wte.weight" if shape.is_tied else "lm_head.weight"]
            logits = F.linear(layer_norm(x, "ln_f"), head)
            return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    loss_function = torch.compile(compute_loss, dynamic=False) if compiled else compute_loss
    return _Model(list(weights.values()), loss_function)


def _update_weights(loss: Tensor, model: _Model, optimizer: torch.optim.Optimizer) -> None:
    loss.backward()  # type: ignore[no-untyped-call]
    torch.nn.utils.clip_grad_norm_(model.parameters, 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def prepare_step(
    shape: list[Any], weights_path: str, bfloat16: bool = False, compiled: bool = False
) -> PreparedBenchmark:
    """The output is the losses of the first two steps."""
    model = _create_model(Shape(*shape), weights_path, bfloat16, compiled)
    optimizer = torch.optim.AdamW(
        model.parameters, LR, BETAS, weight_decay=WEIGHT_DECAY, fused=True
    )
    batch = torch.from_numpy(Shape(*shape).create_batch())
    ids, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()

    def run_step() -> list[float]:
        _update_weights(loss := model.compute_loss(ids, targets), model, optimizer)
        return [loss.item()]

    return PreparedBenchmark(run_step() + run_step(), run_step)


def run_classic_training(
    shape: list[Any], weights_path: str, tokens_path: str, steps: int, compiled: bool = False
) -> PreparedBenchmark:
    """Run the `classic` recipe once. The output is its final validation loss and its seconds."""
    model = _create_model(Shape(*shape), weights_path, False, compiled)
    seq_len, batch_size = Shape(*shape).n_positions, Shape(*shape).batch_size
    param_groups = [
        {"params": [p for p in model.parameters if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(param_groups, betas=BETAS, fused=True)
    splits = load_file(tokens_path)
    train_sequences = splits["train"].unfold(0, seq_len + 1, 1)
    val_sequences = splits["val"].unfold(0, seq_len + 1, seq_len)

    def compute_batch_loss(batch: Tensor) -> Tensor:
        return model.compute_loss(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())

    @torch.no_grad()
    def compute_val_loss() -> float:
        batches = torch.split(val_sequences, batch_size)
        total_loss = math.fsum(compute_batch_loss(batch).item() * len(batch) for batch in batches)
        return total_loss / len(val_sequences)

    compute_val_loss()  # a warm-up, so that compilation is not timed
    compute_batch_loss(train_sequences[:batch_size]).backward()  # type: ignore[no-untyped-call]
    optimizer.zero_grad()
    torch.manual_seed(0)
    start = perf_counter()
    for step in range(steps):
        if step % EVAL_INTERVAL == 0:
            compute_val_loss()
        for group in optimizer.param_groups:
            group["lr"] = _get_learning_rate(step, steps)
        batch = train_sequences[torch.randint(len(train_sequences), [batch_size])]
        _update_weights(compute_batch_loss(batch), model, optimizer)
    return PreparedBenchmark([compute_val_loss(), perf_counter() - start])


def _get_learning_rate(step: int, total_steps: int) -> float:
    """Linear warm-up, then cosine decay."""
    if step < WARMUP_STEPS:
        return PEAK_LR * (step + 1) / WARMUP_STEPS
    progress = (step - WARMUP_STEPS) / (total_steps - WARMUP_STEPS)
    return MIN_LR + (PEAK_LR - MIN_LR) * (1 + math.cos(math.pi * progress)) / 2


def prepare_generation(
    weights_path: str, prompt_ids: list[list[int]], max_new_tokens: int
) -> PreparedBenchmark:
    """The reference model's decode loop, which has no KV cache, on the `mini` shape."""
    model = TinyGPT(
        MINI.vocab_size,
        d=MINI.n_embd,
        heads=MINI.n_head,
        layers=MINI.n_layer,
        ctx=MINI.n_positions,
        tied=True,
        gelu="tanh",
    )
    model.load_state_dict(load_file(weights_path))
    ids = torch.tensor(prompt_ids)

    @torch.inference_mode()
    def generate_tokens(token_count: int = max_new_tokens) -> Tensor:
        return model.generate(ids, token_count, temperature=0)

    return PreparedBenchmark(generate_tokens(3)[0, -3:].tolist(), generate_tokens)
