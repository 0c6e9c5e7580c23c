"""Small models for the generation tests, and an unoptimized reference decode loop."""

import numpy as np

from minigpt import GPT, GPTConfig, Tensor, no_grad
from minigpt.generation import GenerationConfig, TextGenerator
from minigpt.generation.sampling import Sampler
from minigpt.models import ReplayedModel
from minigpt.text import Tokenizer
from minigpt.verify.self_test import perturb_weights

ALPHABET = "\n abcdefghi"


def make_random_lm(context_length=8, seed=0, dtype="float64", alphabet=ALPHABET, **overrides):
    """Its weights are large enough for every token and position to affect the text."""
    tokenizer = Tokenizer.characters(alphabet)
    shape = {"vocab_size": tokenizer.vocab_size, "n_layer": 2, "n_head": 2, "n_embd": 16}
    model = GPT(GPTConfig(n_positions=context_length, **shape | overrides), seed, dtype).eval()
    perturb_weights(model, 0.3, seed)
    return TextGenerator(model, tokenizer)


def generate_reference(lm, prompt, window_hop=1, **options):
    """Run an uncached forward pass and create a new sampler for each token."""
    config, context_length = GenerationConfig(**options), lm.model.config.n_positions
    tokens = lm.tokenizer.encode(prompt)[-context_length:]
    window, prompt_length = list(tokens), len(tokens)
    for _ in range(config.max_new_tokens):
        with no_grad():
            logits = lm.model([window]).data[0, -1]
        sampler = Sampler(config, config.seed, tokens)
        token_id = sampler.sample_token(sampler.penalize_repetition(logits), len(tokens))
        tokens.append(token_id)
        window = [*(window[window_hop:] if len(window) == context_length else window), token_id]
    return lm.tokenizer.decode(tokens[prompt_length:])


class ScriptedGPT(GPT):
    """After a prompt of one token, it generates `script` under any sampling options."""

    def __init__(self, vocab_size, script):
        super().__init__(GPTConfig(vocab_size, len(script) + 1, n_layer=1, n_head=1, n_embd=4))
        self.script = np.array([*script, 0])

    def forward(self, ids):
        batch_size, seq_len = np.shape(ids)
        one_hot = self.script[:seq_len, None] == np.arange(self.config.vocab_size)
        return Tensor(np.tile(1000 * one_hot, (batch_size, 1, 1)))


def make_scripted_lm(tokenizer, script):
    return TextGenerator(ScriptedGPT(tokenizer.vocab_size, script).eval(), tokenizer)


def record_inputs(monkeypatch, model):
    """Return a list that receives the ids [B, T] of each forward pass of `model`.

    The class is patched, because a patched instance would not use the KV cache.
    """
    inputs, compute_features, run_pass = [], GPT.compute_features, ReplayedModel._run_pass

    def record_and_replay(self, ids, *args):
        input_count = len(inputs)
        logits = run_pass(self, ids, *args)
        if self.model is model and len(inputs) == input_count:  # no Python code of the model ran
            inputs.append(np.array(ids))
        return logits

    def record_and_compute(self, ids, *args):
        if self is model:
            inputs.append(np.array(ids))
        return compute_features(self, ids, *args)

    monkeypatch.setattr(GPT, "compute_features", record_and_compute)
    monkeypatch.setattr(ReplayedModel, "_run_pass", record_and_replay)
    return inputs


def get_shapes(inputs):
    return [ids.shape for ids in inputs]
