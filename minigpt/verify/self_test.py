"""The self-test that `minigpt check` runs on the user's installation and processor."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minigpt import kernels, nn, optim
from minigpt.autograd import no_grad
from minigpt.kernels import Array
from minigpt.models import PRESETS, CausalLM, GPTConfig, LlamaConfig, ModelConfig, create_model
from minigpt.verify.gradcheck import gradcheck
from minigpt.verify.metrics import relative_error

logger = logging.getLogger(__name__)

# No dimension is a multiple of the SIMD width, so the kernels' remainder loops run too.
_GPT_CONFIG = GPTConfig(vocab_size=53, n_positions=37, n_layer=2, n_head=3, n_embd=57)
UNALIGNED_CONFIGS: frozendict[str, ModelConfig] = frozendict(
    {
        "GPT": _GPT_CONFIG,
        "GPT with erf GELU": replace(_GPT_CONFIG, activation_function="gelu"),
        "Llama": LlamaConfig(
            vocab_size=53,
            max_position_embeddings=37,
            num_hidden_layers=2,
            num_attention_heads=3,
            num_key_value_heads=1,
            head_dim=22,
            hidden_size=57,
            intermediate_size=101,
        ),
    }
)
GRADCHECK_GPT_CONFIG = GPTConfig(vocab_size=7, n_positions=5, n_layer=2, n_head=2, n_embd=8)
GRADCHECK_LLAMA_CONFIG = LlamaConfig(
    vocab_size=7,
    max_position_embeddings=5,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    hidden_size=8,
    intermediate_size=6,
)
FLOAT32_TOLERANCE = 2e-5  # about one rounding error per term of the longest sum, 4 * 57


class CheckResult(NamedTuple):
    name: str
    passed: bool
    detail: str


def run_checks() -> Iterator[CheckResult]:
    """Run the checks, and yield each result when it is ready."""
    yield from check_new_model()
    yield check_gradients()
    yield check_gradients("Llama gradients", GRADCHECK_LLAMA_CONFIG)
    if kernels.has_numba():
        yield check_compiled_kernels()
    else:
        logger.info("Numba is not installed, so there are no compiled kernels to check")
    yield check_cache()


def perturb_weights[Model: nn.Module](model: Model, std: float = 0.3, seed: int = 0) -> Model:
    """Add noise to every parameter in place. Biases of 0 and norm weights of 1 hide errors."""
    rng = np.random.default_rng(seed)
    for parameter in model.parameters():
        parameter.data += std * rng.standard_normal(parameter.shape)
    return model


def check_new_model() -> Iterator[CheckResult]:
    model = create_model(PRESETS["tinygpt"].create_config("gpt2", vocab_size=64))
    ids, targets = _make_batch(model, 8)
    with no_grad():
        shape, loss = model(ids).shape, model.loss(ids, targets).item()
    parameter_count, uniform_loss = model.num_parameters(), math.log(64)
    yield CheckResult(
        "parameters",
        parameter_count == 1_024_384,
        f"tinygpt at vocabulary 64 has {parameter_count:,}",
    )
    yield CheckResult("logits", shape == (8, 128, 64), f"a batch of 8 by 128 gives shape {shape}")
    yield CheckResult(
        "first loss", abs(loss - uniform_loss) < 0.3, f"{loss:.2f}, and ln 64 is {uniform_loss:.2f}"
    )


def check_gradients(
    name: str = "gradients", config: ModelConfig = GRADCHECK_GPT_CONFIG
) -> CheckResult:
    model = perturb_weights(create_model(config).to("float64"))
    ids, targets = _make_batch(model, 2)
    result = gradcheck(lambda: model.loss(ids, targets), dict(model.named_parameters()))
    counts = f"{model.num_parameters():,} parameters in {len(result.errors)} tensors"
    return CheckResult(name, bool(result), f"{counts}: {result}")


def check_compiled_kernels() -> CheckResult:
    errors = {}
    for model_name, base_config in UNALIGNED_CONFIGS.items():
        config = replace(base_config, dropout=0.1)
        actual, expected = _run_training_step(config, "numba"), _run_training_step(config, "numpy")
        for name in expected:
            errors[f"{name} of the {model_name}"] = relative_error(actual[name], expected[name])
    worst_name = max(errors, key=errors.__getitem__)
    error = errors[worst_name]
    detail = f"a training step differs from the NumPy kernels' by {error:.1e} (in {worst_name})"
    return CheckResult("compiled kernels", error < FLOAT32_TOLERANCE, detail)


def _run_training_step(config: ModelConfig, backend: str) -> dict[str, Array]:
    """Return the loss, the clipped gradients and the updated weights."""
    with kernels.use_backend(backend):
        model = perturb_weights(create_model(config), std=0.1).train()
        loss = model.loss(*_make_batch(model, 7))
        loss.backward()
        optim.clip_grad_norm(model.parameters(), 0.5)
        # With the default eps, a gradient that is only rounding error would take a full step.
        optim.AdamW(model.parameters(), lr=0.01, eps=0.01).step()
    grads = {f"grad.{name}": np.asarray(p.grad) for name, p in model.named_parameters()}
    return {"loss": loss.data} | grads | model.state_dict()


def check_cache() -> CheckResult:
    error = max(map(_measure_cache_error, UNALIGNED_CONFIGS.values()))
    detail = f"logits differ from an uncached forward pass by {error:.1e}"
    return CheckResult("cached decoding", error < FLOAT32_TOLERANCE, detail)


def _measure_cache_error(config: ModelConfig) -> float:
    model = perturb_weights(create_model(config), std=0.1).eval()
    ids, _ = _make_batch(model, 2)
    cache = model.new_cache(batch_size=2)
    chunks = np.split(ids, range(20, ids.shape[1]), axis=1)  # a prompt, then a token at a time
    cached = np.concatenate([model(chunk, cache).data for chunk in chunks], axis=1)
    return relative_error(cached, model(ids).data)


def _make_batch(model: CausalLM, batch_size: int) -> tuple[Array, Array]:
    """Return random ids that fill the context, and their targets."""
    shape = batch_size, model.config.max_position_embeddings + 1
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=shape)
    return tokens[:, :-1], tokens[:, 1:]
