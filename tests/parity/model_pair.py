"""A GPT and a PyTorch TinyGPT with the same weights, and their results under GPT-2's names."""

import copy

import numpy as np
import torch

from minigpt import GPT
from minigpt.models import PRESETS
from minigpt.verify import relative_error
from minigpt.verify.self_test import perturb_weights
from reference import TinyGPT
from tests.arrays import Ids, make_arrays
from tests.parity import strategies
from tests.tolerances import get_tolerance

TINYGPT_NAMES = {
    "wte.": "tok.",
    "wpe.": "pos.",
    "h.": "blocks.",
    "ln_1.": "ln1.",
    "ln_2.": "ln2.",
    "ln_f.": "ln.",
    "attn.c_attn.": "qkv.",
    "attn.c_proj.": "proj.",
    "mlp.c_fc.": "mlp.0.",
    "mlp.c_proj.": "mlp.2.",
    "lm_head.": "head.",
}


class ModelPair:
    """`model`, with noise on every weight, and `reference`, with the same values in float64."""

    def __init__(self, config, dtype, seed=0, std=0.3):
        self.model = perturb_weights(GPT(config, seed, dtype), std, seed)
        self.reference = build_reference(config).double()
        weights = self.model.state_dict()
        self.weight_names = list(weights)
        assert len(weights) == len(list(self.reference.parameters()))
        for name, view in self.get_reference_weights().items():
            view[...] = weights[name]

    def run_minigpt(self, ids, targets):
        """Return the logits, the loss and the gradients, by name."""
        self.model.zero_grad()
        loss = self.model.loss(ids, targets)
        loss.backward()
        grads = {f"grad.{name}": p.grad for name, p in self.model.named_parameters()}
        return {"logits": self.model(ids).data, "loss": loss.data} | grads

    def run_torch(self, ids, targets, dtype=torch.float64, autocast=False):
        reference = copy.deepcopy(self.reference).to(dtype)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits, loss = reference(torch.tensor(ids), torch.tensor(targets))
        loss.backward()
        grads = {
            f"grad.{name}": view_as_in_out(name, get_tinygpt_parameter(reference, name).grad)
            for name in self.weight_names
        }
        return {"logits": logits.detach().double().numpy(), "loss": loss.item()} | grads

    def get_reference_weights(self):
        return {
            name: view_as_in_out(name, get_tinygpt_parameter(self.reference, name))
            for name in self.weight_names
        }

    def compute_errors(self, actual, expected):
        """A gradient's error is relative to its weight; that of the logits or loss, to the head."""
        assert actual.keys() == expected.keys()
        inputs = {f"grad.{name}": p.data for name, p in self.model.named_parameters()}
        head = self.model.head.weight.data
        return {k: relative_error(actual[k], expected[k], inputs.get(k, head)) for k in expected}

    def compute_large_case_errors(self, ids, targets):
        """Return minigpt's errors and PyTorch's in float32, against PyTorch in float64."""
        expected = self.run_torch(ids, targets)
        results = self.run_minigpt(ids, targets), self.run_torch(ids, targets, torch.float32)
        return tuple(self.compute_errors(actual, expected) for actual in results)

    def get_tolerance(self, ids):
        """Add the reduction lengths of each block, then those of the head and the gradients."""
        config, seq_len = self.model.config, ids.shape[1]
        block_terms = 5 * config.n_embd + config.head_dim + 2 * seq_len + config.intermediate_size
        head_terms = 2 * config.n_embd + config.vocab_size + ids.size
        return get_tolerance(self.model.dtype, config.n_layer * block_terms + head_terms)


def draw_model_case(data, dtype):
    """Return a `ModelPair` of a random config, ids and targets."""
    config, *batch = data.draw(strategies.model_cases(dtype))
    seed = data.draw(strategies.seeds)
    return ModelPair(config, dtype, seed), *make_arrays(batch, dtype, seed)


def make_large_case(preset):
    """Return a float32 `ModelPair` of a preset, and ids and targets of 512 tokens."""
    config = PRESETS[preset].create_config("gpt2", vocab_size=64)
    shape = 512 // config.n_positions, config.n_positions
    batch = make_arrays([Ids(shape, 64), Ids(shape, 64, ignored_fraction=0.1)], np.float32)
    return ModelPair(config, np.float32, std=0.05), *batch


def build_reference(config):
    """Return a TinyGPT for `config`. Options that its constructor lacks are set on its modules."""
    width, gelu = config.n_embd, "erf" if config.activation_function == "gelu" else "tanh"
    sizes = config.vocab_size, width, config.n_head, config.n_layer, config.n_positions
    reference = TinyGPT(*sizes, tied=config.tie_word_embeddings, gelu=gelu)
    for layer_number, block in enumerate(reference.blocks, start=1):
        if config.n_inner:
            block.mlp[0] = torch.nn.Linear(width, config.n_inner)
            block.mlp[2] = torch.nn.Linear(config.n_inner, width)
        if not config.scale_attn_weights:
            block.scale = 1.0
        if config.scale_attn_by_inverse_layer_idx:
            block.scale /= layer_number
        if config.layer_norm_epsilon != 1e-5:
            block.ln1.eps = block.ln2.eps = reference.ln.eps = config.layer_norm_epsilon
    return reference


def get_tinygpt_parameter(reference, name):
    for gpt2_prefix, tinygpt_prefix in TINYGPT_NAMES.items():
        name = name.replace(gpt2_prefix, tinygpt_prefix)
    return reference.get_parameter(name)


def view_as_in_out(name, tensor):
    """Return a NumPy view of a weight or gradient, transposed if it is an [out, in] matrix."""
    array = tensor.detach().numpy()
    return array.T if ".c_" in name else array
