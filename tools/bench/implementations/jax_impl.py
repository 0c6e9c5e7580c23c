"""JAX, with the whole step in one `jit` call that updates its donated arrays in place."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from safetensors.numpy import load_file

from tools.bench.implementations import PreparedBenchmark
from tools.bench.shapes import BETAS, LR, WEIGHT_DECAY, Shape

type Arrays = dict[str, Any]


class _TrainState(NamedTuple):
    weights: Arrays
    exp_avg: Arrays
    exp_avg_sq: Arrays
    step: Any


def _compute_loss(weights: Arrays, batch: Any, shape: Shape) -> Any:
    def linear(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def layer_norm(x: Any, name: str) -> Any:
        x_hat = jax.nn.standardize(x, epsilon=1e-5)
        return x_hat * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = (weights["wte.weight"][batch[:, :-1]] + weights["wpe.weight"]).reshape(-1, shape.n_embd)
    for block in (f"h.{layer}" for layer in range(shape.n_layer)):
        qkv = linear(layer_norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = (
            chunk.reshape(shape.batch_size, shape.n_positions, shape.n_head, -1)
            for chunk in jnp.split(qkv, 3, -1)
        )
        attn_output = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(attn_output.reshape(x.shape), f"{block}.attn.c_proj")
        hidden = linear(layer_norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        x += linear(jax.nn.gelu(hidden, approximate=shape.is_tied), f"{block}.mlp.c_proj")
    logits = layer_norm(x, "ln_f") @ weights["wte.weight" if shape.is_tied else "lm_head.weight"].T
    target_logits = jnp.take_along_axis(logits, batch[:, 1:].reshape(-1, 1), -1)[:, 0]
    return (jax.nn.logsumexp(logits, -1) - target_logits).mean()


def _update_state(state: _TrainState, batch: Any, shape: Shape) -> tuple[_TrainState, Any]:
    """Return the state after one clipped AdamW step, and the loss before it."""
    weights, exp_avg, exp_avg_sq, step = state
    loss, grads = jax.value_and_grad(_compute_loss)(weights, batch, shape)
    grad_norm = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in grads.values()))
    (beta1, beta2), step = BETAS, step + 1
    for name, grad in grads.items():
        grad *= jnp.minimum(1, 1 / (grad_norm + 1e-6))
        exp_avg[name] = beta1 * exp_avg[name] + (1 - beta1) * grad
        exp_avg_sq[name] = beta2 * exp_avg_sq[name] + (1 - beta2) * grad * grad
        denominator = jnp.sqrt(exp_avg_sq[name] / (1 - beta2**step)) + 1e-8
        update = LR / (1 - beta1**step) * exp_avg[name] / denominator
        weights[name] = weights[name] * (1 - LR * WEIGHT_DECAY) - update
    return _TrainState(weights, exp_avg, exp_avg_sq, step), loss


def prepare_step(shape: list[Any], weights_path: str) -> PreparedBenchmark:
    """The output is the losses of the first two steps."""
    weights = {name: jnp.array(weight) for name, weight in load_file(weights_path).items()}
    exp_avg, exp_avg_sq = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    state = _TrainState(weights, exp_avg, exp_avg_sq, step=jnp.zeros(()))
    batch = jnp.array(Shape(*shape).create_batch())
    update_state = jax.jit(partial(_update_state, shape=Shape(*shape)), donate_argnums=0)

    def run_step() -> list[float]:
        nonlocal state
        state, loss = jax.block_until_ready(update_state(state, batch))
        return [float(loss)]

    return PreparedBenchmark(run_step() + run_step(), run_step)
