"""A best-first search for the few known mistakes that together reproduce a faulty tensor."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from minigpt.kernels import Array
from minigpt.verify.diagnosis.checks import MIN_SCALE, TensorCheck, compute_rms
from minigpt.verify.diagnosis.graph import CallSite
from minigpt.verify.diagnosis.mistakes import MISTAKES, Hypothesis

MAX_MISTAKES = 4  # behind one tensor
MISTAKE_PENALTY = 0.1  # each further mistake must lower the log error by this much
MIN_IMPROVEMENT = 2  # the factor by which an explanation must lower the error
DECISIVE_IMPROVEMENT = 100  # no other candidate need be tried after one that reaches this
MAX_FIT_STEPS = 10

# In the units of `TensorCheck.cost`, of which one core does about 1e10 a second.
MAX_COST = 6e11
MAX_COST_WITHOUT_PROGRESS = 2e10

type Explanation = tuple[Hypothesis, ...]


class Trial(NamedTuple):
    hypotheses: Explanation
    error: float  # RMS over the rows' relative errors
    log_error: float  # their mean logarithm, which also rewards getting only some rows right

    @property
    def priority(self) -> float:
        """Rounded, so that equivalent mistakes keep the order of the table."""
        return round(self.log_error + MISTAKE_PENALTY * len(self.hypotheses), 3)


class MistakeSearch:
    def __init__(self, check: TensorCheck, expected: Array) -> None:
        self.check, self.cost = check, 0.0
        self._scales = compute_rms(check.actual)[:, None] + MIN_SCALE
        self._latest: tuple[Explanation, Array] = (), expected
        self.baseline = self._run_trial(())

    def confirm(self, hypotheses: Explanation) -> Explanation | None:
        """Return the necessary ones among `hypotheses` if they reproduce the tensor, else None."""
        return self._confirm(self._run_trial(hypotheses))

    def find_explanation(self) -> Explanation | None:
        candidates = list_candidates(self.check)
        order, visited = count(), set[frozenset[Hypothesis]]()
        queue = [(self.baseline.priority, next(order), self.baseline)]
        best_priority, cost_at_progress = math.inf, 0.0
        while queue:
            parent = self._fit_values(heapq.heappop(queue)[-1])
            if explanation := self._confirm(parent):
                return explanation
            is_progress = parent.priority < best_priority
            has_stalled = (
                not is_progress and self.cost > cost_at_progress + MAX_COST_WITHOUT_PROGRESS
            )
            if has_stalled or self.cost > MAX_COST:
                break
            for candidate in list(candidates) if len(parent.hypotheses) < MAX_MISTAKES else ():
                key = frozenset((*parent.hypotheses, candidate))
                if (
                    key in visited
                    or _overlaps(candidate, parent.hypotheses)
                    or self.cost > MAX_COST
                ):
                    continue
                visited.add(key)
                child = self._extend(parent, candidate)
                is_decisive = child.error * DECISIVE_IMPROVEMENT < parent.error
                if is_decisive and (explanation := self._confirm(child)):
                    return explanation
                if not math.isclose(child.error, parent.error, rel_tol=1e-9):
                    heapq.heappush(queue, (child.priority, next(order), child))
                elif not (parent.hypotheses or candidate.mistake.is_fitted):
                    candidates.remove(candidate)  # it has no effect on this tensor
            if is_progress:
                best_priority, cost_at_progress = parent.priority, self.cost
        return None

    def _confirm(self, trial: Trial) -> Explanation | None:
        """If `trial` reproduces the tensor, return its simplest form that does so about as well."""

        def is_reproduced(hypotheses: Explanation, max_error: float) -> bool:
            is_close = self._run_trial(hypotheses).error < max_error
            return is_close and self.check.matches(hypotheses, self._compute(hypotheses))

        max_error = self.baseline.error / MIN_IMPROVEMENT
        if not (trial.error < max_error and is_reproduced(trial.hypotheses, max_error)):
            return None
        max_error = min(max_error, MIN_IMPROVEMENT * trial.error)
        hypotheses, max_cost = list(trial.hypotheses), self.cost + MAX_COST_WITHOUT_PROGRESS

        def try_replacement(index: int, **fields: Any) -> bool:
            changed = hypotheses.copy()
            changed[index] = changed[index]._replace(**fields)
            remaining = tuple(hypothesis for hypothesis in changed if hypothesis.sites)
            if is_equivalent := is_reproduced(remaining, max_error):
                hypotheses[:] = changed
            return is_equivalent

        for index, (mistake, sites, value) in enumerate(trial.hypotheses):
            if len(hypotheses) > 1 and try_replacement(index, sites=()):
                continue
            for site in reversed(sites):  # the last may follow the tensor, and so not affect it
                if len(hypotheses[index].sites) > 1 and self.cost < max_cost:
                    try_replacement(
                        index, sites=tuple(s for s in hypotheses[index].sites if s is not site)
                    )
            if mistake.is_fitted:
                guesses = mistake.get_values(self.check.recomputer.create_context(sites[0]))
                nearest_guess = min(guesses, key=lambda guess: abs(guess - value))
                for simple_value in nearest_guess, *(float(f"{value:.{n}g}") for n in (1, 2)):
                    if simple_value == value or try_replacement(index, value=simple_value):
                        break
        return tuple(hypothesis for hypothesis in hypotheses if hypothesis.sites)

    def _extend(self, parent: Trial, candidate: Hypothesis) -> Trial:
        """Add `candidate` to `parent`. A fitted value starts from the best of its guesses."""
        if not candidate.mistake.is_fitted:
            return self._run_trial((*parent.hypotheses, candidate))
        context = self.check.recomputer.create_context(candidate.sites[0])
        trials = []
        for guess in candidate.mistake.get_values(context):
            trials.append(self._run_trial((*parent.hypotheses, candidate._replace(value=guess))))
            if trials[-1].error * DECISIVE_IMPROVEMENT < parent.error:
                break
        return self._fit_values(min(trials, key=lambda trial: trial.error))

    def _fit_values(self, trial: Trial) -> Trial:
        """Refine the fitted values by Gauss-Newton steps, for as long as each clearly helps."""
        indices = [i for i, h in enumerate(trial.hypotheses) if h.mistake.is_fitted]
        for _ in range(MAX_FIT_STEPS if indices and math.isfinite(trial.error) else 0):
            hypotheses, columns = trial.hypotheses, []
            residuals = self._compute_residuals(hypotheses)
            for index in indices:
                mistake, sites, value = hypotheses[index]
                expected = mistake.get_expected(self.check.recomputer.create_context(sites[0]))
                step = 1e-4 * max(value, expected)
                shifted = self._compute_residuals(_replace_value(hypotheses, index, value + step))
                columns.append((shifted - residuals) / 1e-4)
            jacobian = np.column_stack(columns)
            if not np.isfinite(jacobian).all():
                break
            updates = np.linalg.lstsq(jacobian.T @ jacobian, -residuals @ jacobian)[0]
            for index, update in zip(indices, updates, strict=True):
                mistake, sites, value = hypotheses[index]
                expected = mistake.get_expected(self.check.recomputer.create_context(sites[0]))
                unit = max(value, expected)
                value = float(np.clip(value + update * unit, value / 10, unit * 100))
                hypotheses = _replace_value(hypotheses, index, value)
            if not (refined := self._run_trial(hypotheses)).error < 0.9 * trial.error:
                break
            trial = refined
        return trial

    def _run_trial(self, hypotheses: Explanation) -> Trial:
        expected = self._compute(hypotheses)
        # Relative to both, so that an unrelated output has an error of 1 whatever its magnitude.
        scales = np.hypot(compute_rms(expected), self._scales[:, 0])
        errors = np.nan_to_num(compute_rms(expected - self.check.actual) / scales, nan=math.inf)
        log_error = np.log(np.maximum(errors, self.check.rounding_error / 100)).mean()
        return Trial(hypotheses, math.sqrt(np.mean(errors**2)), float(log_error))

    def _compute_residuals(self, hypotheses: Explanation) -> Array:
        scales = np.maximum(self._scales, self._scales.max() * 1e-6)  # a row may be all zeros
        residuals: Array = (self._compute(hypotheses) - self.check.actual) / scales
        return residuals.ravel()

    def _compute(self, hypotheses: Explanation) -> Array:
        if hypotheses != self._latest[0]:
            self.cost += self.check.cost
            self._latest = hypotheses, self.check.compute(hypotheses)
        return self._latest[1]


def list_candidates(check: TensorCheck) -> list[Hypothesis]:
    """Return each mistake that is possible in `check.candidate_sites`, at one or at several."""
    recomputer, candidates = check.recomputer, []
    candidate_sites = sorted(check.candidate_sites, key=lambda site: site.index)
    for mistake in MISTAKES:
        if mistake.is_backward != check.is_backward:
            continue
        sites_by_value = defaultdict(list)
        for site in candidate_sites:
            context = recomputer.create_context(site)
            if isinstance(site.module, mistake.modules) and mistake.condition(context):
                for value in [None] if mistake.is_fitted else mistake.get_values(context):
                    if not _overlaps(Hypothesis(mistake, (site,), value), recomputer.confirmed):
                        sites_by_value[value].append(site)
        for value, sites in sites_by_value.items():
            candidates += [Hypothesis(mistake, group, value) for group in _group_sites(sites)]
    # All layers usually share their code, so those candidates come first in a sparse trace.
    if len({site.layer for site in candidate_sites} - {None}) > 1 and not check.is_backward:
        return sorted(candidates, key=lambda h: len({site.layer for site in h.sites} - {None}) == 1)
    return sorted(candidates, key=lambda hypothesis: len(hypothesis.sites))


def _group_sites(sites: Sequence[CallSite]) -> Iterator[tuple[CallSite, ...]]:
    """Yield, once each: all sites, those of one role, those of one layer, and each alone."""
    groups = [tuple(sites)]
    for attribute in "role", "layer", "name":
        sites_by_key = defaultdict(list)
        for site in sites:
            sites_by_key[getattr(site, attribute)].append(site)
        groups += map(tuple, sites_by_key.values())
    yield from dict.fromkeys(groups)


def _overlaps(candidate: Hypothesis, hypotheses: Sequence[Hypothesis]) -> bool:
    """Whether one of `hypotheses` already has this mistake at one of the candidate's sites."""
    return any(
        other.mistake is candidate.mistake
        and (other.value == candidate.value or not candidate.mistake.is_repeatable)
        and not set(other.sites).isdisjoint(candidate.sites)
        for other in hypotheses
    )


def _replace_value(hypotheses: Explanation, index: int, value: float) -> Explanation:
    return *hypotheses[:index], hypotheses[index]._replace(value=value), *hypotheses[index + 1 :]
