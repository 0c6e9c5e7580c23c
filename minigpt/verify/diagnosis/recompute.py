"""Runs the model's own modules in float64 on the inputs that a port gave to its modules."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from minigpt import nn
from minigpt.autograd import Tensor, grad_enabled, record, wrap_array
from minigpt.kernels import Array
from minigpt.verify.diagnosis.graph import CallSite, ModuleGraph
from minigpt.verify.diagnosis.mistakes import MISTAKES, Hypothesis, PatchContext
from minigpt.verify.diagnosis.port_trace import PortTrace

UNIT_ROUNDOFFS = frozendict(float64=2**-53, float32=2**-24, float16=2**-11, bfloat16=2**-8)
MIN_TERM_COUNT = 256  # covers exp, tanh and the sums over positions in a narrow model
LOST_TERM_RATIO = 8  # a softmax's denominator loses up to one rounding error in this many terms


class _OutputComputed(Exception):
    """Ends a forward pass at the requested module."""

    def __init__(self, output: Array) -> None:
        self.output = output


@dataclass
class _Pass:
    """The settings of the forward pass in progress."""

    must_compute: Callable[[CallSite], bool]
    final_site: CallSite | None
    on_backward: Callable[[int], None] = lambda site_index: None  # when it reaches a site
    rng: np.random.Generator | None = None  # simulates the port's rounding
    hypotheses: dict[nn.Module, list[Hypothesis]] = field(default_factory=dict)


class Recomputer:
    """Intercepts every module call, so that later modules get the port's output, not the model's.

    With a `noise_seed`, each output also gets a random relative error of the size of the port's
    rounding. The effect shows how much the result amplifies such errors: Monte Carlo arithmetic
    (Parker, 1997).
    """

    _pass: _Pass

    def __init__(self, graph: ModuleGraph, port: PortTrace, precision: str) -> None:
        self.graph, self.port, self.precision = graph, port, precision
        self._accumulator_roundoff = min(UNIT_ROUNDOFFS[precision], UNIT_ROUNDOFFS["float32"])
        self.confirmed: list[Hypothesis] = []  # the port's mistakes so far, applied in every pass
        self.complete_sites = {s for s, a in port.activations.items() if a.is_written.all()}
        self._methods = {s: getattr(s.module, s.method_name) for s in graph.sites.values()}
        for site in graph.sites.values():
            setattr(site.module, site.method_name, partial(self._call_site, site))

    def get_rounding_error(self, site: CallSite) -> float:
        """Return the relative error of one module in the port's precision.

        A sum of n terms has sqrt(n) rounding errors (Higham and Mary, 2019). A half-precision
        port accumulates in float32, so there the rounding of the result dominates.
        """
        config = self.graph.model.config
        softmax_size = config.vocab_size if site.name == "loss" else 0
        error_count = math.sqrt(max(config.hidden_size, softmax_size, MIN_TERM_COUNT))
        if isinstance(site.module, nn.RoPE):  # the angle grows with the position, as does its error
            error_count += self.port.token_count
        return max(UNIT_ROUNDOFFS[self.precision], error_count * self._accumulator_roundoff)

    def create_context(self, site: CallSite, value: object = None) -> PatchContext:
        module, port = site.module, self.port
        decode_start = port.decode_start or 0
        return PatchContext(self.graph, site, module, module.forward, value, port.ids, decode_start)

    def compute_output(
        self,
        segment: Sequence[CallSite],
        hypotheses: Sequence[Hypothesis] = (),
        noise_seed: int | None = None,
    ) -> Array:
        """Return the rows [T, width] that the last site of `segment` should have produced."""
        final_site = segment[-1]
        required = {*segment, *final_site.ancestors}

        def must_compute(site: CallSite) -> bool:
            # Inside a block, a mistake may read a value that the correct dataflow does not.
            return site in required or (bool(site.ancestors) and site not in self.complete_sites)

        try:
            with grad_enabled.set(False):
                self._run_model(_Pass(must_compute, final_site), hypotheses, noise_seed)
        except _OutputComputed as result:
            return final_site.to_rows(result.output)
        raise AssertionError(f"{final_site} was not called")

    def stream_gradients(
        self,
        parameter_names: Collection[str],
        consume: Callable[[str, Array], object],
        hypotheses: Sequence[Hypothesis] = (),
        noise_seed: int | None = None,
    ) -> None:
        """Backpropagate through the port's activations, and pass each gradient to `consume`.

        Each is passed on as soon as it is complete, since together they are as large as the model.
        """
        parameters = self.graph.parameters
        for name, parameter in parameters.items():
            parameter.requires_grad = name in parameter_names
        owner_indices = {name: self.graph.find_owner(name).index for name in parameter_names}
        pending = sorted(parameter_names, key=owner_indices.__getitem__)
        first_index = owner_indices[pending[0]]

        def release_gradients(site_index: int) -> None:
            while pending and owner_indices[pending[-1]] > site_index:
                parameter = parameters[name := pending.pop()]
                grad, parameter.grad = parameter.grad, None  # None if a mistake detached it
                consume(name, np.zeros(parameter.shape) if grad is None else grad)

        def must_compute(site: CallSite) -> bool:
            return site.index >= first_index or site not in self.complete_sites

        with grad_enabled.set(True):
            loss = self._run_model(
                _Pass(must_compute, None, release_gradients), hypotheses, noise_seed
            )
        if loss.requires_grad:
            loss.backward()
        release_gradients(-1)

    def _run_model(
        self, settings: _Pass, hypotheses: Sequence[Hypothesis], noise_seed: int | None
    ) -> Tensor:
        self._pass = settings
        settings.rng = rng = None if noise_seed is None else np.random.default_rng(noise_seed)
        for hypothesis in (*self.confirmed, *hypotheses):
            for site in hypothesis.sites:
                self._pass.hypotheses.setdefault(site.module, []).append(hypothesis)
        self.graph.loss.denominator_errors = None
        if rng:
            # Adding tiny terms to a large sum loses them, so this error has one sign, and grows
            # with the number of terms and not with its root.
            error = max(self.graph.model.config.vocab_size, MIN_TERM_COUNT) / LOST_TERM_RATIO
            errors = rng.uniform(0, error, self.port.ids.T.shape)
            self.graph.loss.denominator_errors = errors * self._accumulator_roundoff
        return self.graph.loss(self.graph.model(self.port.ids), self.port.ids)

    def _call_site(self, site: CallSite, *args: Any) -> Tensor:
        activation = self.port.activations.get(site)
        if not self._pass.must_compute(site):
            if site not in self.complete_sites:  # nothing that is requested depends on it
                return wrap_array(site.from_rows(np.zeros((self.port.token_count, site.width))))
            rows = self.port.activations[site].rows
            return self._add_noise(site, wrap_array(site.from_rows(rows.astype(np.float64))))
        with self._apply_hypotheses(site):
            output: Tensor = getattr(site.module, site.method_name)(*args)
        if site is self._pass.final_site:
            raise _OutputComputed(self._add_noise(site, output).data)
        value = output.data
        if activation:
            rows = np.where(activation.is_written[:, None], activation.rows, site.to_rows(value))
            value = site.from_rows(rows).reshape(output.shape)

        def backward(grad: Array) -> tuple[Array]:
            self._pass.on_backward(site.index)
            return (grad,)

        # Later modules get the port's value, and the gradient passes through to the model's.
        return self._add_noise(site, record(value, (output,), backward, saved=()))

    @contextmanager
    def _apply_hypotheses(self, site: CallSite) -> Iterator[None]:
        """Give the module its own method back, with the attributes that its mistakes replace."""
        attributes = site.module.__dict__
        original_attributes = attributes.copy()
        try:
            attributes[site.method_name] = self._methods[site]
            hypotheses = self._pass.hypotheses.get(site.module, ())
            for mistake, _, value in sorted(hypotheses, key=lambda h: MISTAKES.index(h.mistake)):
                attributes |= mistake.patch(self.create_context(site, value))
            yield
        finally:
            attributes.clear()
            attributes |= original_attributes

    def _add_noise(self, site: CallSite, x: Tensor) -> Tensor:
        if (rng := self._pass.rng) is None:
            return x
        error = self.get_rounding_error(site)

        def perturb(array: Array) -> Array:
            return np.asarray(array * rng.uniform(1 - error, 1 + error, array.shape))

        return record(perturb(x.data), (x,), lambda grad: (perturb(grad),), saved=())
