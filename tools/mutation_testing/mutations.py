"""The mutations. Each is a plausible bug that raises no error."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mutation:
    name: str
    file: str  # relative to minigpt/
    original: str  # source text that occurs exactly once in the file
    mutated: str
    priority_tests: tuple[str, ...]  # pytest arguments to try before the fallback tests

    def is_applicable(self, root: Path) -> bool:
        path = root / "minigpt" / self.file
        return path.is_file() and path.read_text("utf-8").count(self.original) == 1

    def apply(self, root: Path) -> None:
        path = root / "minigpt" / self.file
        path.write_text(path.read_text("utf-8").replace(self.original, self.mutated), "utf-8")


def _select_tests(file: str, *keywords: str) -> tuple[str, ...]:
    return f"tests/{file}.py", "-k", " and ".join(keywords)


def _select_op_tests(name: str) -> tuple[str, ...]:
    return _select_tests("parity/test_ops", "gradients_match_pytorch", "float64", name)


def _select_tensor_op_tests(name: str) -> tuple[str, ...]:
    return *_select_tests("parity/test_tensor_ops", name), "-m", "slow"


def _select_kernel_tests(*keywords: str) -> tuple[str, ...]:
    return _select_tests("kernels/test_backends", *keywords)


MODEL_TESTS = _select_tests("parity/test_model", "float64")
CACHE_TESTS = _select_tests("parity/test_model", "float64", "cached")
ENGINE_TESTS = _select_tests("autograd/test_engine", "numpy")
OVERRIDE_TESTS = _select_tests("models/test_overrides")
REPLAY_TESTS = _select_tests("models/test_replay", "numpy")
TRAINING_REPLAY_TESTS = _select_tests("models/test_training_replay", "not numpy")
PRECISION_TESTS = _select_tests("kernels/test_precision", "int16")
PROGRAM_TESTS = _select_tests("torch/test_random_programs")
EXPRESSION_TESTS = _select_tests("torch/test_expressions")
STABILITY_TESTS = _select_tests("parity/test_extremes", "float32-numpy")
LLAMA_TESTS = _select_tests("parity/test_llama", "float64")
LLAMA_DECODE_TESTS = _select_tests("llama/test_model", "replayed", "numpy")

# fmt: off
MUTATIONS = [
    # A different model, whose gradients are still consistent with its forward pass
    Mutation("no causal mask", "kernels/numpy_backend/softmax.py", "key_count - query_count,",
             "key_count,", MODEL_TESTS),
    Mutation("causal mask off by one", "kernels/numpy_backend/softmax.py",
             "key_count - query_count,", "key_count - query_count + 1,", MODEL_TESTS),
    Mutation("no attention scale", "models/gpt2_config.py", "1 / math.sqrt(self.head_dim)", "1.0",
             MODEL_TESTS),
    Mutation("attention scale from hidden_size", "models/gpt2_config.py",
             "math.sqrt(self.head_dim)", "math.sqrt(self.n_embd)", MODEL_TESTS),
    Mutation("no position embedding", "models/gpt2.py", "+ self.wpe(positions)",
             "+ self.wpe(positions) * 0", MODEL_TESTS),
    Mutation("square weight transposed", "nn/layers.py", "F.linear(x, self.weight, self.bias)",
             "F.linear(x, self.weight, self.bias, self.weight.shape == self.weight.shape[::-1])",
             MODEL_TESTS),
    Mutation("erf GELU instead of tanh", "models/gpt2_config.py", 'gelu_new="tanh"',
             'gelu_new="none"', MODEL_TESTS),
    Mutation("LayerNorm epsilon 1e-6", "models/gpt2_config.py", "epsilon: float = 1e-5",
             "epsilon: float = 1e-6", _select_tests("parity/test_model", "float64", "defaults")),
    Mutation("ln_1 used for ln_2", "models/gpt2.py", "self.mlp(self.ln_2(x))",
             "self.mlp(self.ln_1(x) + self.ln_2(x) * 0)", MODEL_TESTS),
    Mutation("tied head detached", "models/base.py", "self.head.weight, targets",
             "self.head.weight.detach() + self.head.weight * 0, targets", MODEL_TESTS),

    # Backward functions and the autograd engine
    Mutation("LayerNorm gradient lacks a term", "kernels/numpy_backend/layer_norm.py",
             "grad_x -= x_hat", "pass", _select_op_tests("layer_norm")),
    Mutation("softmax gradient lacks a term", "kernels/numpy_backend/softmax.py",
             "np.subtract(grad, weighted_mean,", "np.subtract(grad, 0,",
             _select_op_tests("softmax")),
    Mutation("GELU derivative lacks factor 3", "kernels/formulas.py",
             "3 * SQRT_2_OVER_PI * GELU_CUBIC_COEFF", "SQRT_2_OVER_PI * GELU_CUBIC_COEFF",
             _select_op_tests("gelu")),
    Mutation("broadcast gradient averaged", "kernels/numpy_backend/broadcasting.py", "x.sum(axis",
             "x.mean(axis", _select_op_tests("add")),
    Mutation("loss ignores grad_output", "functional/fused_losses.py",
             "kernels.scale_(grad_head, grad)", "pass",
             _select_op_tests("head_cross_entropy")),
    Mutation("ignored targets count in the mean", "functional/fused_losses.py", "1 / len(rows)",
             "1 / prod(shape[:-1])", _select_op_tests("head_cross_entropy")),
    Mutation("gradients overwritten, not summed", "autograd/engine.py",
             "    if total is None:\n        return", "    if True:\n        return", ENGINE_TESTS),
    Mutation("repeated id keeps one gradient", "kernels/numpy_backend/embedding.py",
             "np.add.reduceat(rows[order], starts, axis=0)", "rows[order][starts]", ENGINE_TESTS),
    Mutation("sparse gradient overwrites dense", "kernels/numpy_backend/embedding.py",
             "target[unique_ids] +=", "target[unique_ids] =", ENGINE_TESTS),
    Mutation("accumulation into a shared gradient", "autograd/engine.py", "grad, node.owns_grads)",
             "grad, type(grad) is np.ndarray and grad.flags.carray)", ENGINE_TESTS),
    Mutation("every gradient counts as owned", "autograd/recording.py",
             "owns_grads: bool = False", "owns_grads: bool = True", ENGINE_TESTS),
    Mutation("outputs of a node share one gradient slot", "autograd/recording.py",
             "Edge(node, index)", "Edge(node, 0)", _select_op_tests("chunk")),
    Mutation("backward uses the current precision", "autograd/engine.py", "set(node.precision)",
             "set(kernels.matmul_precision.get())", ENGINE_TESTS),
    Mutation("saved output is not versioned", "autograd/recording.py",
             "(*saved, out) if saves_output else saved", "saved",
             _select_tests("autograd/test_in_place", "numpy")),
    Mutation("dropout does not rescale", "kernels/numpy_backend/elementwise.py", "1 / (1 - p)", "1",
             _select_op_tests("dropout")),
    Mutation("dropout repeats its mask", "nn/dropout.py", "self.call_count += 1", "pass",
             _select_tests("nn/test_dropout", "numpy")),

    # Algebraically equivalent, but numerically unstable
    Mutation("softmax without max subtraction", "kernels/numpy_backend/softmax.py",
             "np.subtract(x, x.max(axis=-1, keepdims=True),", "np.subtract(x, 0,", STABILITY_TESTS),
    Mutation("LayerNorm without mean correction", "kernels/numpy_backend/layer_norm.py",
             "x_hat -= x_hat.mean(axis=-1, keepdims=True)", "pass", STABILITY_TESTS),
    Mutation("NumPy scalar promotes to float64", "autograd/dtypes.py",
             "kind, 0, 0, DEFAULT_DTYPES[kind]", "kind, 2, 8, np.asarray(x).dtype",
             _select_tests("autograd/test_tensor", "scalar", "numpy")),

    # Views, in-place ops and PyTorch's interface
    Mutation("write to a view keeps the overwritten gradient", "autograd/aliasing.py",
             "grad_view.fill(0)", "pass", PROGRAM_TESTS),
    Mutation("view keeps its graph after a write to its base", "autograd/tensor.py",
             "refresh_view(self)", "pass", PROGRAM_TESTS),
    Mutation("window ignores the view's offset", "autograd/aliasing.py",
             "kernels.get_address(x) - min(bounds)", "0", PROGRAM_TESTS),
    Mutation("in-place op bypasses shared memory", "autograd/ops/in_place.py",
             "if is_shared or not is_recorded:", "if not is_recorded:", PROGRAM_TESTS),
    Mutation("assignment keeps the overwritten gradient", "autograd/ops/indexing.py",
             "grad_x[key] = 0", "pass", PROGRAM_TESTS),
    Mutation("assignment is not versioned", "autograd/ops/indexing.py", "x.version.count += 1",
             "pass", _select_tests("autograd/test_in_place", "numpy")),
    Mutation("slice gradient overwrites the total", "autograd/engine.py",
             'kernels.binary("add", target, self.values)', "self.values", PROGRAM_TESTS),
    Mutation("repeated index keeps one gradient", "autograd/ops/indexing.py",
             "np.add.at(grad_view, advanced, grad)", "grad_view[advanced] = grad",
             _select_tensor_op_tests("gather")),
    Mutation("0-d tensor promotes as any other", "autograd/dtypes.py", "2 if x.ndim else 1", "2",
             EXPRESSION_TESTS),
    Mutation("variance is biased", "autograd/ops/reductions.py", "unbiased: bool = True",
             "unbiased: bool = False", EXPRESSION_TESTS),
    Mutation("tied maxima each get the whole gradient", "autograd/ops/reductions.py",
             "grad / is_extreme.sum(dims, grad.dtype, keepdims=True)", "grad", EXPRESSION_TESTS),
    Mutation("einsum sums a label too early", "autograd/ops/contraction.py",
             "all(x.shape[dim] == 1 for x in factors)", "True", _select_tensor_op_tests("einsum")),
    Mutation("classes stay on dimension 1", "torch/nn/functional.py", "input.movedim(1, -1), ",
             "input.reshape(input.movedim(1, -1).shape), ", _select_tensor_op_tests("nll_loss")),
    Mutation("square PyTorch weight is not transposed", "nn/module.py",
             "if name in transposed_names else",
             "if name in transposed_names and len(set(weight.shape)) > 1 else",
             _select_tests("nn/test_torch_state_dict")),
    Mutation("replay misses a write outside kernels", "autograd/ops/indexing.py",
             "kernels.prevent_replay()", "pass", REPLAY_TESTS),
    Mutation("replay freezes a branch", "kernels/api/memory.py", "    prevent_replay()\n", "",
             REPLAY_TESTS),
    Mutation("SGD dampens its first gradient", "optim/sgd.py", '(state["step"] > 1)', "1",
             _select_tests("parity/test_optimizers", "sgd", "float64")),
    Mutation("strided loop skips a carry", "kernels/numba_backend/strided.py",
             "Axes(index.outer + 1, 0, 0, 0)", "Axes(index.outer, 0, 0, 0)",
             _select_kernel_tests("small", "where")),
    Mutation("column sum drops its last block", "kernels/numba_backend/reductions.py",
             "min(first_row + BLOCK_ROWS, row_count)", "min(first_row + BLOCK_ROWS, row_count - 1)",
             _select_kernel_tests("small", "sum_axes")),

    # The KV cache
    Mutation("cached positions off by one", "models/kv_cache.py", "outer(past_lengths,",
             "outer((np.array(past_lengths) - 1).clip(0),", CACHE_TESTS),
    Mutation("cache length off by one", "models/kv_cache.py", "+= new_length", "+= new_length - 1",
             CACHE_TESTS),
    Mutation("all rows use row 0's position", "models/kv_cache.py", "outer(past_lengths,",
             "outer(past_lengths[:1] * batch_size,",
             _select_tests("models/test_kv_cache", "numpy")),
    Mutation("cache growth loses the stored positions", "models/kv_cache.py",
             "grown[:, :, :previous_length] = previous", "pass",
             _select_tests("models/test_kv_cache", "numpy")),

    # Fused, replayed and quantized forms of a model
    Mutation("fused loss bypasses an override", "models/base.py", "if self.has_standard_head():",
             "if True:", OVERRIDE_TESTS),
    Mutation("supports_cache ignores overridden methods", "models/base.py",
             " and overridden.isdisjoint(methods)", "", OVERRIDE_TESTS),
    Mutation("is_unmodified ignores scalar attributes", "models/registry.py",
             "and actual != value:", "and False:", OVERRIDE_TESTS),
    Mutation("replay keeps the recorded ids", "models/replay.py", "recorded.ids[...] = ids", "pass",
             REPLAY_TESTS),
    Mutation("replay survives cache growth", "models/replay.py", "cache.allocated_length,", "",
             REPLAY_TESTS),
    Mutation("replay freezes computation outside kernels", "models/replay.py",
             "if is_exact else None", "", REPLAY_TESTS),
    Mutation("training replay ignores changed attributes", "models/training_replay.py",
             "and all(map(operator.is_,", "or all(map(operator.is_,", TRAINING_REPLAY_TESTS),
    Mutation("training replay overwrites a pending pass", "models/training_replay.py",
             "idle_passes.pop()", "idle_passes[0]", TRAINING_REPLAY_TESTS),
    Mutation("training replay returns its own gradient arrays", "models/training_replay.py",
             "is_owned=False", "is_owned=True", TRAINING_REPLAY_TESTS),
    Mutation("int8 quantization truncates", "kernels/quantization.py", "np.rint(", "np.trunc(",
             _select_tests("models/test_quantize", "rounding")),

    # Optimizers
    Mutation("no clipping", "kernels/numpy_backend/optimizers.py", "if not factor >= 1:",
             "if False:", _select_tests("parity/test_optimizers", "trajectory")),
    Mutation("learning-rate schedule ignored", "optim/adam.py", 'lr, (beta1, beta2) = group["lr"]',
             'lr, (beta1, beta2) = vars(self).setdefault("first", group["lr"])',
             _select_tests("parity/test_optimizers", "trajectory")),
    Mutation("AdamW epsilon inside sqrt", "kernels/formulas.py",
             "sqrt(exp_avg_sq) * params.inv_sqrt_bias_correction2 + params.eps",
             "sqrt(exp_avg_sq + params.eps) * params.inv_sqrt_bias_correction2",
             _select_tests("parity/test_optimizers", "adamw_matches", "float64")),
    Mutation("maximize ignored", "optim/optimizer.py", '-grad if group["maximize"] else grad',
             "grad", _select_tests("test_optim", "numpy")),
    Mutation("AdamW without bias correction", "optim/adam.py", "lr / bias_correction1", "lr",
             _select_tests("parity/test_optimizers", "adamw_matches", "float64")),
    Mutation("Muon aspect ratio inverted", "optim/muon.py", "n_out / n_in", "n_in / n_out",
             _select_tests("parity/test_optimizers", "muon_matches_its", "float64")),
    Mutation("Muon's preconditioner not transposed", "optim/muon.py", "preconditioners.mT",
             "preconditioners",
             _select_tests("parity/test_optimizers", "whitened_muon", "float64")),

    # The usual mistakes in a Llama
    Mutation("RoPE pairs adjacent channels", "kernels/numpy_backend/rotary.py",
             "np.s_[..., :half], np.s_[..., half:]", "np.s_[..., 0::2], np.s_[..., 1::2]",
             LLAMA_TESTS),
    Mutation("RoPE rotates values too", "models/llama.py", "self.attend(q, k, v, cache)",
             "self.attend(q, k, F.rope(v, *rope), cache)", LLAMA_TESTS),
    Mutation("RoPE gradient not inverted", "functional/rotary.py", "sin, True)", "sin, False)",
             _select_op_tests("rope")),
    Mutation("RoPE exponent halved", "models/llama_config.py", "2) / self.head_dim",
             "2) / self.head_dim / 2", LLAMA_TESTS),
    Mutation("Llama 3 scales every frequency", "models/llama_config.py", "bounds, (0, 1)",
             "bounds, (0, 0)", LLAMA_TESTS),
    Mutation("RoPE ignores cached positions", "models/llama.py", "compute_rope_tables(positions,",
             "compute_rope_tables(positions - positions[..., :1],", LLAMA_DECODE_TESTS),
    Mutation("KV heads tiled, not grouped", "kernels/numba_backend/attention/blocked.py",
             "kv_head, key_count = head * kv_head_count // head_count,",
             "kv_head, key_count = head % kv_head_count,",
             _select_tests("parity/test_llama", "float32-numba")),
    Mutation("gate and up swapped", "models/llama.py", "self.gate_proj(x), self.up_proj(x)",
             "self.up_proj(x), self.gate_proj(x)", LLAMA_TESTS),
    Mutation("attention scale ignores head_dim", "models/llama.py", "math.sqrt(config.head_dim)",
             "math.sqrt(width / config.num_attention_heads)", LLAMA_TESTS),
    Mutation("q_norm used for k_norm", "models/llama.py", "self.k_proj(x), self.k_norm",
             "self.k_proj(x), self.q_norm", LLAMA_TESTS),
    Mutation("RMSNorm subtracts the mean", "kernels/numpy_backend/layer_norm.py",
             "np.multiply(x, _compute_inverse_rms(x, eps), out=empty(x.shape, x.dtype))",
             "_normalize(x, eps)[0]", LLAMA_TESTS),
    Mutation("GGUF keeps transformers' RoPE pairs", "formats/gguf_writer.py",
             "halves.swapaxes(1, 2)", "halves", _select_tests("llama/test_gguf", "interleaves")),

    # The compiled kernels
    Mutation("edge tile drops last column", "kernels/numba_backend/gemm/microkernel.py",
             "(remainder > last_vector)", "(remainder > last_vector + 1)",
             _select_kernel_tests("small", "matmul")),
    Mutation("edge tile writes an extra row", "kernels/numba_backend/gemm/microkernel.py",
             "(row < m)", "(row < m + 1)", _select_kernel_tests("small", "matmul")),
    Mutation("int16 omits a correction", "kernels/numba_backend/gemm/int16_packing.py",
             "if i % 2:", "if i % 4 == 1:", PRECISION_TESTS),
    Mutation("int16 scale has another limit", "kernels/numba_backend/gemm/int16_packing.py",
             "magnitude * (1 / limit)", "magnitude * (1 / (limit + 1))", PRECISION_TESTS),
    Mutation("int16 sum overflows", "kernels/rounding.py", "INT16_LIMIT = 2047",
             "INT16_LIMIT = 4095", PRECISION_TESTS),
    Mutation("unmasked vector store", "kernels/numba_backend/foreach.py",
             "store(weight + i, w, n)", "store(weight + i, w, n + 1)",
             _select_kernel_tests("small", "adamw")),
    Mutation("masked lanes count in variance", "kernels/numba_backend/layer_norm.py",
             "blend_prefix(width - i, load(row + i, width - i) - mean, 0)",
             "load(row + i, width - i) - mean", _select_kernel_tests("small", "layer_norm")),
    Mutation("compiled causal mask off by one", "kernels/numba_backend/attention/blocked.py",
             "range(1, block.query_count)", "range(2, block.query_count)",
             _select_kernel_tests("small", "attention")),
    Mutation("decode mask off by one", "kernels/numba_backend/attention/decode.py",
             "past_length + t + 1 - key", "past_length + t + 2 - key",
             _select_kernel_tests("small", "cached")),
    Mutation("each k-split adds the bias", "kernels/numba_backend/gemm/gemv.py",
             "bias if k_split == 0 else null()", "bias", _select_kernel_tests("large", "bias")),
    Mutation("exp polynomial lacks last term", "kernels/numba_backend/runtime/simd_math.py",
             "C4 + r * C5", "C4", _select_kernel_tests("small", "gelu")),
]
# fmt: on
