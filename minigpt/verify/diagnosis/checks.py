"""Decides whether one of a port's tensors differs from the model's by more than rounding error."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from minigpt import nn
from minigpt.kernels import Array
from minigpt.verify.diagnosis.graph import CallSite
from minigpt.verify.diagnosis.mistakes import Hypothesis
from minigpt.verify.diagnosis.recompute import Recomputer
from minigpt.verify.tensor_diff import GRADIENT_SCALE_FLOOR
from minigpt.verify.trace_names import GRADIENT_PREFIX
from minigpt.verify.unfused_attention import AttentionProbabilities

SAFETY_FACTOR = 6  # the tolerance, in multiples of the simulated rounding error
MAX_NOISE_SAMPLES = 16
MAX_UNDERESTIMATE = 1000  # n samples underestimate the noise by at most the nth root of this
SKETCH_WIDTH = 16
MIN_SCALE = 1e-300

# The cost of an evaluation is counted in multiply-adds, so that a search is deterministic.
CALL_COST = 5e5  # the interpreter's time for one module
WEIGHT_READ_COST = 16  # reading a weight takes as long as using it for this many tokens


def compute_rms(rows: Array) -> Array:
    rms: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64) / rows.shape[1])
    return rms


def compute_error_ratios(
    errors: Array, scales: Array, rounding_error: float, measure_noise: Callable[[int], Array]
) -> Array:
    """Return each row's error over its tolerance. A ratio above 1, or NaN, is a fault.

    Args:
        errors, scales: The RMS of each row's difference, and of its expected value.
        rounding_error: The relative error of one module, which gives the smallest tolerance.
        measure_noise: Maps a seed to the RMS change of each row under simulated rounding. It is
            called only until the result is clear.
    """
    scales = scales + MIN_SCALE
    noise = scales * rounding_error / math.sqrt(3)  # the RMS of a uniform error
    ratios: Array = errors / (SAFETY_FACTOR * noise)
    max_undecided_ratio = math.inf
    for sample_count in range(1, MAX_NOISE_SAMPLES + 1):
        if not 1 < ratios.max() < max_undecided_ratio:
            break
        # The largest sample, since errors through many layers have heavy tails. A row is also
        # allowed the relative noise of the median row.
        noise = np.maximum(noise, measure_noise(sample_count))
        ratios = errors / (SAFETY_FACTOR * np.maximum(noise, scales * np.median(noise / scales)))
        max_undecided_ratio = MAX_UNDERESTIMATE ** (1 / sample_count)
    return ratios


class TensorCheck:
    """One of the port's tensors as rows, each of which has its own scale and tolerance."""

    name: str
    is_backward: bool
    actual: Array  # [rows, width]
    rounding_error: float  # of one module
    candidate_sites: list[CallSite]  # the modules in which a mistake could change this tensor
    cost: float  # of `compute`

    def __init__(self, recomputer: Recomputer, site: CallSite) -> None:
        self.recomputer, self.site = recomputer, site

    def compute(self, hypotheses: Sequence[Hypothesis], noise_seed: int | None = None) -> Array:
        """Return what a port with these mistakes would have written in place of `actual`."""
        raise NotImplementedError

    def format_index(self, row: int, column: int) -> str:
        raise NotImplementedError

    def compute_error_ratios(self, hypotheses: Sequence[Hypothesis], expected: Array) -> Array:
        return compute_error_ratios(
            compute_rms(expected - self.actual),
            compute_rms(expected),
            self.rounding_error,
            lambda seed: compute_rms(self.compute(hypotheses, seed) - expected),
        )

    def matches(self, hypotheses: Sequence[Hypothesis], expected: Array) -> bool:
        return bool((self.compute_error_ratios(hypotheses, expected) <= 1).all())

    def _estimate_cost(self, sites: Sequence[CallSite]) -> float:
        token_count, cost = self.recomputer.port.token_count, 0.0
        for site in sites:
            cost += CALL_COST
            if isinstance(site.module, nn.Linear) or site.name == "logits":
                cost += site.module.weight.data.size * (token_count + WEIGHT_READ_COST)
            elif isinstance(site.module, AttentionProbabilities):
                cost += 10 * token_count**2 * self.recomputer.graph.model.config.hidden_size
        return cost


class ActivationCheck(TensorCheck):
    """A module's output, with a row for each position that the port wrote."""

    is_backward = False

    def __init__(self, recomputer: Recomputer, site: CallSite) -> None:
        super().__init__(recomputer, site)
        rows, self.is_written = recomputer.port.activations[site]
        self.name, self.actual = site.name, rows[self.is_written]
        self.rounding_error = recomputer.get_rounding_error(site)
        self.segment = recomputer.graph.find_segment(site, recomputer.complete_sites)
        # Almost any mistake with a fitted value could reproduce a single number.
        self.candidate_sites = [site] if site.name == "loss" else [*self.segment, *site.ancestors]
        self.cost = self._estimate_cost([*self.segment, *site.ancestors]) + 5 * CALL_COST

    def compute(self, hypotheses: Sequence[Hypothesis], noise_seed: int | None = None) -> Array:
        rows = self.recomputer.compute_output(self.segment, hypotheses, noise_seed)
        return rows[self.is_written]

    def format_index(self, row: int, column: int) -> str:
        if self.name == "loss":
            return ""
        position = f"position {np.flatnonzero(self.is_written)[row]}"
        if isinstance(self.site.module, AttentionProbabilities):
            head, key = divmod(column, len(self.is_written))
            return f"{position}, head {head}, key {key}"
        return f"{position}, channel {column}"


class GradientCheck(TensorCheck):
    """A parameter's gradient, as one row."""

    is_backward = True

    def __init__(
        self,
        recomputer: Recomputer,
        parameter_name: str,
        actual: Array,
        candidate_sites: list[CallSite],
    ) -> None:
        super().__init__(recomputer, recomputer.graph.find_owner(parameter_name))
        self.parameter_name, self.candidate_sites = parameter_name, candidate_sites
        self.name, self.actual = GRADIENT_PREFIX + parameter_name, actual.reshape(1, -1)
        self.rounding_error = recomputer.get_rounding_error(recomputer.graph.sites["loss"])
        self.cost = 2 * self._estimate_cost([*recomputer.graph.sites.values()][self.site.index :])

    def compute(self, hypotheses: Sequence[Hypothesis], noise_seed: int | None = None) -> Array:
        gradients: dict[str, Array] = {}
        names = [self.parameter_name]
        self.recomputer.stream_gradients(names, gradients.__setitem__, hypotheses, noise_seed)
        return gradients[self.parameter_name].reshape(1, -1)

    def format_index(self, row: int, column: int) -> str:
        shape = self.recomputer.graph.parameters[self.parameter_name].shape
        return f"{self.name}{[int(index) for index in np.unravel_index(column, shape)]}"


class _GradientStats(NamedTuple):
    error: Array  # [1], as the next
    scale: Array
    sketch: Array


class BatchedGradientCheck:
    """The result of a `GradientCheck` for many parameters, from shared backward passes."""

    def __init__(
        self, recomputer: Recomputer, names: Sequence[str], hypotheses: Sequence[Hypothesis] = ()
    ) -> None:
        self.recomputer, self._hypotheses = recomputer, hypotheses
        self._stats: dict[str, _GradientStats] = {}
        self._noise: dict[int, dict[str, Array]] = {}  # by seed
        recomputer.stream_gradients(names, self._add_stats, hypotheses)
        self._scale_floor = GRADIENT_SCALE_FLOOR * max(s.scale.item() for s in self._stats.values())

    def matches(self, name: str) -> bool:
        error, scale, _ = self._stats[name]
        scale = np.maximum(scale, self._scale_floor)
        rounding_error = self.recomputer.get_rounding_error(self.recomputer.graph.sites["loss"])
        measure_noise = partial(self._measure_noise, name)
        return bool(compute_error_ratios(error, scale, rounding_error, measure_noise) <= 1)

    def _add_stats(self, name: str, expected: Array) -> None:
        actual = self.recomputer.port.read_gradient(name, expected)
        scale, sketch = compute_rms(expected.reshape(1, -1)), _compute_sketch(expected)
        expected -= actual
        self._stats[name] = _GradientStats(compute_rms(expected.reshape(1, -1)), scale, sketch)

    def _measure_noise(self, name: str, seed: int) -> Array:
        def add_noise(key: str, noisy: Array) -> None:
            self._noise[seed][key] = compute_rms(_compute_sketch(noisy) - self._stats[key].sketch)

        if seed not in self._noise:
            self._noise[seed] = {}
            self.recomputer.stream_gradients(self._stats, add_noise, self._hypotheses, seed)
        return self._noise[seed][name]


def _compute_sketch(gradient: Array) -> Array:
    """Return a small linear map of `gradient` with about its RMS (Johnson and Lindenstrauss)."""
    if gradient.ndim == 2:
        width = gradient.shape[1]
        projection = np.random.default_rng(0).normal(0, width**-0.5, (width, SKETCH_WIDTH))
        gradient = gradient @ projection
    return gradient.reshape(1, -1).copy()
