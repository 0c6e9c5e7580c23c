"""The mistakes that `port.py` can make, and what `diagnose` must say about each."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from minigpt import GPT, GPTConfig, Llama, LlamaConfig
from minigpt.verify.self_test import perturb_weights
from tests.verify.port import INTERNAL_NAMES, Port

IDS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 7]
DECODE_STEPS = 4


@cache
def create_model(model_type):
    if model_type == "gpt2":
        return perturb_weights(GPT(GPTConfig(13, 16, n_layer=2, n_head=3, n_embd=24)), std=0.15)
    config = LlamaConfig(
        *(13, 16, 2, 4, 24, 40),
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        rope_theta=500.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
        model_type=model_type,
    )
    return perturb_weights(Llama(config), std=0.15)


class Mistake(NamedTuple):
    key: str  # in `port.py`
    modules: str  # a regular expression for the names of the modules that can make it
    description: str  # a regular expression
    conflict: str = ""  # mistakes with a letter in common cannot both be made in one module
    required_pass: str = ""  # `decoding`, or a pass without it: `prefill`


NORM, LAYER_NORM, RMS_NORM = r".*(ln_.|norm)", r".*ln_.", r".*norm"
FIRST_NORM = r".*0.(ln_1|input_layernorm)"  # later, a small change of epsilon is below rounding
LINEAR, ATTEND, ROPE = r".*(_proj|c_attn|c_fc)", r".*attend", r".*rope"
POSITIONS, BLOCK, GELU = r"wpe|.*rope", r"\w+\.\d", r"h.*act"

# fmt: off
INJECTED_MISTAKES = [
    Mistake("epsilon 1e-6", FIRST_NORM, "epsilon is 1e-06, expected 1e-05", "eo"),
    Mistake("no epsilon", FIRST_NORM, "epsilon is 0 or negligible", "eo"),
    Mistake("epsilon 3e-4", NORM, "epsilon is 0.0003, expected 1e-05", "e"),
    Mistake("epsilon outside", FIRST_NORM, "after the square root", "on"),
    Mistake("other norm", NORM, "this is (RMS|Layer)Norm", "n"),
    Mistake("unbiased variance", LAYER_NORM, "divided by 23, expected 24", "v"),
    Mistake("summed squares", NORM, "squares are summed", "veo"),
    Mistake("no norm", NORM, "normalization is missing", "eonvwbc"),
    Mistake("no gain", NORM, "weight is missing", "w"),
    Mistake("gain plus 1", RMS_NORM, r"1 \+ weight", "w"),
    Mistake("no bias", rf"h{LINEAR}|{LAYER_NORM}", "bias is missing", "b"),
    Mistake("weights of layer 0", rf".*1\.({LINEAR}|{NORM})", "weights of layer 0", "wg"),
    Mistake("weights of ln_1", r".*ln_2", "weights of ln_1", "w"),
    Mistake("weights of up_proj", r".*gate_proj", "weights of up_proj", "w"),
    Mistake("weights of k_proj", r".*v_proj", "weights of k_proj", "w"),
    Mistake("read as [out, in]", LINEAR, r"weight is transposed($|: \[in, out\] is)", "wg"),
    Mistake("stored as [out, in]", LINEAR, r"weight is transposed($|: \[out, in\] is)", "wg"),
    Mistake("GGUF permutation", r".*[qk]_proj", "permuted for RoPE", "g"),
    Mistake("erf GELU", r".*act", "is the erf form of GELU, expected (the tanh|SiLU)", "a"),
    Mistake("tanh GELU", r"layers.*act", "is the tanh form of GELU, expected SiLU", "a"),
    Mistake("sigmoid GELU", GELU, "is the sigmoid form of GELU, expected the tanh", "a"),
    Mistake("SiLU", GELU, "is SiLU, expected the tanh", "a"),
    Mistake("ReLU", r".*act", "is ReLU", "a"),
    Mistake("sigmoid", r"layers.*act", "is sigmoid, expected SiLU", "a"),
    Mistake("no activation", GELU, "activation is missing", "a"),
    Mistake("gate and up swapped", r"layers.*act", "gate and up are swapped"),
    Mistake("scale by width", ATTEND, r"scale is 1/sqrt\(24\), expected 1/sqrt\([68]\)", "s"),
    Mistake("no scale", ATTEND, "scale is 1, expected", "sb"),
    Mistake("scale 0.3", ATTEND, "scale is 0.3, expected", "s"),
    Mistake("no mask", ATTEND, "mask is missing", "m", "prefill"),
    Mistake("mask + 1", ATTEND, "sees the next", "m", "prefill"),
    Mistake("mask - 1", ATTEND, "no position sees itself", "mb", "prefill"),
    Mistake("transposed mask", ATTEND, "mask is transposed", "m", "prefill"),
    Mistake("mask with 0", ATTEND, "masked scores are 0", "m", "prefill"),
    Mistake("mask after softmax", ATTEND, "after the softmax", "m", "prefill"),
    Mistake("softmax over queries", ATTEND, "over the queries", "m", "prefill"),
    Mistake("tiled KV heads", r"layers.*attend", r"reads KV head h % 2, expected h // 2"),
    Mistake("merge by reshape", ATTEND, "merged without a transpose", "", "prefill"),
    Mistake("split by reshape", r".*[._]attn(?<!c_attn)", "split without a", "", "prefill"),
    Mistake("order k, q, v", r"h...attn", "order k, q, v, expected", "o"),
    Mistake("order v, q, k", r"h...attn", "order v, q, k, expected", "o"),
    Mistake("qkv by head", r"h...attn", "by head first", "o"),
    Mistake("cache length - 1", ATTEND, "does not see its own key", "c", "decoding"),
    Mistake("cache length + 1", ATTEND, "reads an empty slot", "c", "decoding"),
    Mistake("cache write - 1", ATTEND, "overwrites the last key", "c", "decoding"),
    Mistake("cache unread", ATTEND, "sees only its own key", "c", "decoding"),
    Mistake("top-left mask", ATTEND, "sees only the first key", "c", "decoding"),
    Mistake("positions from 1", POSITIONS, "positions start at 1, expected 0", "1"),
    Mistake("step position - 1", POSITIONS, "step is off by -1", "p", "decoding"),
    Mistake("step position 0", POSITIONS, "step is at position 0", "p", "decoding"),
    Mistake("no positions", POSITIONS, "position encoding is missing", "1pbsar"),
    Mistake("adjacent pairs", ROPE, r"pairs channels 2i and 2i \+ 1", "a"),
    Mistake("reversed rotation", ROPE, "opposite direction", "r"),
    Mistake("no RoPE scaling", ROPE, "ignores the config's rope_scaling", "s"),
    Mistake("base 10000", ROPE, "base is 10000, expected 500", "b"),
    Mistake("base 2500", ROPE, "base is 2500, expected 500", "b"),
    Mistake("no attention residual", BLOCK, "around attention is missing", "a"),
    Mistake("no MLP residual", BLOCK, "around the MLP is missing", "m"),
    Mistake("normalized attention residual", BLOCK, "around attention is the norm's", "a"),
    Mistake("normalized MLP residual", BLOCK, "around the MLP is the norm's", "m"),
    Mistake("scaled embedding", "wte|embed_tokens", "multiplied by the square root"),
    Mistake("tied head", "logits", "expected the untied lm_head"),
    Mistake("unshifted targets", "loss", "targets are the inputs", "t"),
    Mistake("summed loss", "loss", "loss is a sum", "c"),
    Mistake("loss over T", "loss", "divided by the number of tokens", "ct"),
    Mistake("head gradient overwritten", "wte", "overwrites the tied head's in all rows", "h"),
    Mistake("head gradient overwritten at ids", "wte", "head's in the rows of the ids", "h"),
    Mistake("lookup gradient overwritten", "wte", "overwrites the lookup's", "hl"),
    Mistake("repeated id overwritten", "wte|embed_tokens", "repeated id's gradient", "l"),
    Mistake("attention residual gradient overwritten", BLOCK, "around attention is overwr", "a"),
    Mistake("MLP residual gradient overwritten", BLOCK, "around the MLP is overwritten", "m"),
    Mistake("transposed gradient", r".*(attn.c|[qo])_proj", "gradient is transposed", "g"),
    Mistake("constant variance", NORM, "treats the variance as a constant", "conv"),
    Mistake("no scale in backward", ATTEND, "omits the attention scale", "b"),
    Mistake("scaled gradient", "loss", "gradient is multiplied by 0.37"),
]
# fmt: on

SELECTORS = {
    "internals": lambda name: True,
    "modules": lambda name: not name.endswith(INTERNAL_NAMES),
    "blocks": re.compile(r"ids|loss|grad\..*|(decode\.\d+\.)?(logits|(h|layers)\.\d+)").fullmatch,
    "logits": re.compile(r"ids|(decode\.\d+\.)?logits").fullmatch,
}


@cache
def list_injections(model_type):
    """Return each pair (module name, `Mistake`) that the architecture allows."""
    names = trace_port(create_model(model_type), tensors="internals")
    return [
        (name, mistake)
        for mistake in INJECTED_MISTAKES
        for name in names
        if re.fullmatch(mistake.modules, name)
        and not name.startswith("grad.")
        and (mistake.key, model_type) != ("tied head", "gpt2")
    ]


def draw_injections(model_type, seed, count=3):
    """Draw mistakes uniformly, and a module for each, until they can be made together."""
    rng, injections = np.random.default_rng(seed), list_injections(model_type)
    mistakes = list(dict.fromkeys(mistake for _, mistake in injections))
    while True:
        drawn = []
        for index in rng.choice(len(mistakes), count, replace=False):
            names = [name for name, mistake in injections if mistake == mistakes[index]]
            drawn.append((str(rng.choice(names)), mistakes[index]))
        slots = [(name, letter) for name, mistake in drawn for letter in mistake.conflict]
        required_passes = {mistake.required_pass for _, mistake in drawn}
        is_possible = len(set(slots)) == len(slots) and not required_passes >= {
            "prefill",
            "decoding",
        }
        if is_possible and are_all_observable(create_model(model_type), drawn):
            return drawn


def are_all_observable(model, injections):
    """One mistake can hide another: a step that sees only its own key needs no position."""
    tensors = trace_port(model, injections)
    for index, (_, mistake) in enumerate(injections):
        others = injections.copy()
        others[index] = "no module", mistake
        without = trace_port(model, others)
        if all(np.allclose(x, without[name], rtol=0, atol=1e-5) for name, x in tensors.items()):
            return False
    return True


def trace_port(model, injections=(), tensors="modules", ids=IDS, **port_options):
    decode_steps = DECODE_STEPS * any(
        mistake.required_pass == "decoding" for _, mistake in injections
    )
    mistakes = [(name, mistake.key) for name, mistake in injections]
    port = Port(model.config, model.state_dict(), mistakes, **port_options)
    return {k: v for k, v in port.trace(ids, decode_steps).items() if SELECTORS[tensors](k)}


def are_faults_exact(faults, injections):
    """Whether there is one fault for each injection, with its module and description."""
    return len(faults) == len(injections) and all(
        any(f.module == name and re.search(mistake.description, f.description) for f in faults)
        for name, mistake in injections
    )
