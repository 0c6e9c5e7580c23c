"""Training both models side by side, and Muon written from its definition."""

import math

import numpy as np
import torch

from minigpt import GPTConfig, optim
from tests.arrays import Ids, make_arrays
from tests.parity.model_pair import ModelPair
from tests.tolerances import compute_errors

MAX_NORM = 1.0


class ExactMuon(torch.optim.Optimizer):
    """`torch.optim.Muon` on [out, in] matrices, but in their own precision and not in bfloat16.

    A Newton-Schulz step acts on each singular value alone, so this applies it to those directly.
    """

    def __init__(self, params, lr, momentum, weight_decay):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, beta = group["lr"], group["momentum"]
            for weight in group["params"]:
                buffer = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                buffer.lerp_(weight.grad, 1 - beta)
                update = self.orthogonalize(weight.grad.lerp(buffer, beta), self.state[weight])
                n_out, n_in = weight.shape
                weight *= 1 - lr * group["weight_decay"]
                weight -= lr * math.sqrt(max(1, n_out / n_in)) * update

    def orthogonalize(self, direction, state):
        u, s, v = torch.linalg.svd(direction, full_matrices=False)
        return (u * iterate_newton_schulz(s / s.norm().clamp(min=1e-7), 5)) @ v


class ExactWhitenedMuon(ExactMuon):
    """`WhitenedMuon` from its definition in docs/recipes.md."""

    def orthogonalize(self, direction, state):
        identity = torch.eye(n_in := direction.shape[1], dtype=direction.dtype) / math.sqrt(n_in)
        preconditioner = state.setdefault("preconditioner", identity)
        u, s, v = torch.linalg.svd(preconditioner @ direction.T, full_matrices=False)
        s /= s.norm().clamp(min=1e-7)
        s /= s.square().norm().clamp(min=1e-7).sqrt()
        step = state["step"] = state.get("step", 0) + 1
        if step <= 16 or step % 4 == 0:
            updated = preconditioner - 0.7 * (u * s**2) @ u.T @ preconditioner + 0.005 * identity
            state["preconditioner"] = updated / updated.norm()
        update = preconditioner.T @ (u * iterate_newton_schulz(s, 3)) @ v
        return update.T * math.sqrt(len(s)) / update.norm().clamp(min=1e-7)


def iterate_newton_schulz(s, step_count):
    for _ in range(step_count):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return s


def create_adamw(model, adamw, muon):
    """Weight decay on matrices and embeddings only."""
    matrices = [p for p in model.parameters() if len(p.shape) == 2]
    vectors = [p for p in model.parameters() if len(p.shape) == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return [adamw(groups, betas=(0.9, 0.99), weight_decay=0.1)]


def create_muon_and_adamw(model, adamw, muon):
    """Muon on the blocks' matrices, and AdamW on the other parameters."""
    matrices, other_params = [], []
    for name, p in model.named_parameters():
        in_block = name.startswith(("h.", "blocks."))
        (matrices if in_block and len(p.shape) == 2 else other_params).append(p)
    return [muon(matrices, lr=0.02, momentum=0.95, weight_decay=0.1), adamw(other_params)]


def train_model_pair(create_optimizers, steps=100):
    """Train in float64. Return the errors of the losses, norms and weights, and the history."""
    config = GPTConfig(vocab_size=13, n_positions=8, n_layer=2, n_head=3, n_embd=15)
    pair = ModelPair(config, "float64", std=0.1)
    optimizers = create_optimizers(pair.model, optim.AdamW, optim.Muon)
    torch_optimizers = create_optimizers(pair.reference, torch.optim.AdamW, ExactMuon)
    history, torch_history = [], []
    for step in range(steps):
        (ids,) = make_arrays([Ids((4, 8), 13)], None, seed=step)
        targets = (3 * ids + 1) % 13  # a learnable function of the input
        lr = 0.01 * min((step + 1) / 10, 1 - step / steps)
        loss = pair.model.loss(ids, targets)
        history.append(_run_training_step(pair.model, loss, optimizers, optim.clip_grad_norm, lr))
        _, loss = pair.reference(torch.tensor(ids), torch.tensor(targets))
        torch_history.append(
            _run_training_step(
                pair.reference, loss, torch_optimizers, torch.nn.utils.clip_grad_norm_, lr
            )
        )
    history, expected = (
        dict(zip(["losses", "norms"], np.transpose(rows), strict=True))
        for rows in (history, torch_history)
    )
    errors = compute_errors(
        history | pair.model.state_dict(), expected | pair.get_reference_weights()
    )
    return errors, history


def _run_training_step(model, loss, optimizers, clip_grad_norm, lr):
    model.zero_grad()
    loss.backward()
    norm = clip_grad_norm(model.parameters(), MAX_NORM)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    return loss.item(), float(norm)
