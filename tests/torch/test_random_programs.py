"""Random programs with views, in-place ops and reuse give PyTorch's values and gradients."""

import numpy as np
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import minigpt.torch

# Each runs on either library. a and b are earlier tensors, b with the shape of a, and i is 0 or 1.
VIEWS = [
    "a[i]", "a[i:]", "a[..., ::2]", "a[None]", "a[:, i]", "a.transpose(0, -1)", "a.squeeze()",
    "a.view(-1)", "a.chunk(2, -1)[i]", "a.unbind(-1)[i]", "a.expand(2, *a.shape)", "a.detach()",
]  # fmt: skip
OPS = [
    "a + b", "a * b", "a - 2 * b", "a / (b * b + 1)", "a.tanh()", "a.clone()", "a.sum(-1)",
    "a.softmax(0)", "a[[0, i, 0]]", "a[a > 0.1]", "torch.cat([a, b])", "a @ b.transpose(0, -1)",
    "torch.where(a > 0.1, a, b)", "a.masked_fill(b > 0.1, 2)", "a.amax(0)",
]  # fmt: skip
WRITES = [
    "a += b", "a -= 1", "a *= b", "a *= 0.5", "a.tanh_()", "a.zero_()", "a.copy_(b)",
    "a.masked_fill_(b > 0.1, 3)", "a[i] = b[0]", "a[i] += b[0]", "a[..., i] = 2", "a[b > 0.1] = 0",
    "a[[i]] = b[:1]", "a[[i]] *= b[:1]", "with torch.no_grad(): a += 1",
]  # fmt: skip
STATEMENTS = [f"result = {expression}" for expression in VIEWS + OPS] + WRITES * 2
steps = st.tuples(st.sampled_from(STATEMENTS), *[st.integers(0, 5)] * 2, st.integers(0, 1))


class Program:
    """The tensors so far, in one library. Three start it: a leaf, a result and a constant."""

    def __init__(self, library):
        arrays = np.random.default_rng(0).standard_normal((3, 3, 4))
        self.library, self.expanded_ids = library, set()
        self.leaves = [library.tensor(array, requires_grad=True) for array in arrays[:2]]
        self.tensors = [self.leaves[0], library.tensor(arrays[2]), self.leaves[1] * 1]

    def run_step(self, statement, a_age, b_age, i):
        a, b = (self.tensors[-1 - age % len(self.tensors)] for age in (a_age, b_age))
        if statement in WRITES and id(a) in self.expanded_ids:
            raise RuntimeError("minigpt rejects all of these writes, and PyTorch only most")
        if b.shape != a.shape:
            b = b.flatten()[self.library.arange(a.numel()) % b.numel()].view(a.shape)
        elif statement in WRITES:  # PyTorch's result is undefined for an overlapping operand
            b = b.clone()
        exec(statement, namespace := {"torch": self.library, "a": a, "b": b, "i": i})
        if (result := namespace.get("result")) is not None and result.numel():
            self.tensors.append(result)
            is_view = statement.removeprefix("result = ") in VIEWS
            if "expand" in statement or (is_view and id(a) in self.expanded_ids):
                self.expanded_ids.add(id(result))

    def compute_gradients(self):
        rng, loss = np.random.default_rng(1), sum(leaf.sum() for leaf in self.leaves)
        for x in self.tensors:
            loss = loss + (x * self.library.tensor(rng.standard_normal(x.shape))).sum()
        loss.backward()
        return [np.asarray(leaf.grad) for leaf in self.leaves]


def run_in_pytorch(steps):
    """Return the program and its gradients, or None if PyTorch rejects the program."""
    program = Program(torch)
    try:
        for step in steps:
            program.run_step(*step)
        return program, program.compute_gradients()
    except RuntimeError, IndexError:
        return None


@settings(max_examples=8 * settings().max_examples)
@given(st.lists(steps, min_size=6, max_size=14))
def test_random_program_matches_pytorch(candidates):
    accepted = []
    for step in candidates:
        if run_in_pytorch([*accepted, step]):
            accepted.append(step)
    note(accepted)
    expected, expected_grads = run_in_pytorch(accepted)
    actual = Program(minigpt.torch)
    for step in accepted:
        actual.run_step(*step)
    for x, reference in zip(actual.tensors, expected.tensors, strict=True):
        assert (x.shape, x.requires_grad) == (reference.shape, reference.requires_grad)
        assert_allclose(x.data, reference.detach().numpy(), rtol=1e-10, atol=1e-10)
    assert_allclose(actual.compute_gradients(), expected_grads, rtol=1e-10, atol=1e-10)
