"""Checks each tensor of a port in execution order, and explains those that are wrong."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import product
from os import PathLike
from typing import NamedTuple

import numpy as np

from minigpt.kernels import Array
from minigpt.models import CausalLM
from minigpt.validation import validate_choice, validate_path
from minigpt.verify.diagnosis.checks import (
    SAFETY_FACTOR,
    ActivationCheck,
    BatchedGradientCheck,
    GradientCheck,
    TensorCheck,
    compute_rms,
)
from minigpt.verify.diagnosis.graph import CallSite, ModuleGraph
from minigpt.verify.diagnosis.mistakes import Hypothesis
from minigpt.verify.diagnosis.port_trace import PortTrace
from minigpt.verify.diagnosis.recompute import UNIT_ROUNDOFFS, Recomputer
from minigpt.verify.diagnosis.search import Explanation, MistakeSearch
from minigpt.verify.trace_names import GRADIENT_PREFIX

logger = logging.getLogger(__name__)

MAX_FAILED_SEARCHES = 2  # for one role; the other layers probably have the same unknown mistake
MAX_LISTED_NAMES = 6
MIN_IMPRECISE_FRACTION = 0.25  # of the tensors, to suggest another precision
SLOW_CHECK_COST = 2e9  # above it, a search takes long enough to be announced


class Fault(NamedTuple):
    module: str
    description: str
    is_known: bool  # whether a known mistake reproduces the port's output


@dataclass
class Diagnosis:
    token_count: int
    precision: str
    ignored_names: list[str]  # in the port's trace, but not in the model's
    faults: list[Fault] = field(default_factory=list)
    compared_names: list[str] = field(default_factory=list)
    skipped_names: list[str] = field(default_factory=list)  # they depend on a fault
    suggested_precision: str | None = None  # whose rounding would explain every unknown fault


def diagnose(
    model: CausalLM, port_trace: str | PathLike[str], precision: str = "auto"
) -> Diagnosis:
    """Recompute each module in float64 from the port's own input, and name its mistakes.

    Args:
        port_trace: `ids`, and any other tensors of a trace, in a format that `diff` reads.
        precision: The format whose rounding error is no fault: `float64`, `float32`, `float16`
            or `bfloat16`. `auto` is float32, unless a tensor holds only half-precision values.
    """
    validate_choice("precision", precision, ("auto", *UNIT_ROUNDOFFS))
    config, path = model.config, validate_path("port_trace", port_trace)
    port = PortTrace(path, config.vocab_size, config.max_position_embeddings)
    # A faulty port's values may overflow, and so may those of a mistake that is tried.
    with closing(ModuleGraph(model)) as graph, np.errstate(all="ignore"):
        port.load_activations(graph)
        precision = port.detect_precision() if precision == "auto" else precision
        return _Diagnoser(Recomputer(graph, port, precision)).run()


class _Diagnoser:
    def __init__(self, recomputer: Recomputer) -> None:
        self.recomputer, self.graph, self.port = recomputer, recomputer.graph, recomputer.port
        self.result = Diagnosis(
            self.port.token_count, recomputer.precision, self.port.ignored_names
        )
        self.explanations: dict[str, tuple[CallSite, Explanation]] = {}  # the latest for each role
        self.failed_searches = Counter[str]()  # by role
        self.unexplained_errors: list[float] = []

    def run(self) -> Diagnosis:
        self._check_activations()
        self._check_gradients()
        self.result.suggested_precision = self._suggest_precision()
        return self.result

    def _suggest_precision(self) -> str | None:
        """A port that multiplies in half precision, but stores float32, has many small errors."""
        errors, current_roundoff = self.unexplained_errors, UNIT_ROUNDOFFS[self.result.precision]
        if len(errors) < MIN_IMPRECISE_FRACTION * len(self.result.compared_names):
            return None
        for precision in "float16", "bfloat16":
            roundoff = UNIT_ROUNDOFFS[precision]
            if roundoff > current_roundoff and all(e < SAFETY_FACTOR * roundoff for e in errors):
                return precision
        return None

    def _check_activations(self) -> None:
        # Where the port's value is unknown and may not be the model's, for lack of an explanation.
        unreliable_sites: set[CallSite] = set()
        for site in self.port.activations:
            check = ActivationCheck(self.recomputer, site)
            expected = check.compute(())
            matches = check.matches((), expected)
            has_nan_input = self.result.faults and not np.isfinite(expected).all()
            if not matches and (has_nan_input or unreliable_sites.intersection(check.segment)):
                self.result.skipped_names.append(check.name)
                continue
            self.result.compared_names.append(check.name)
            if explanation := self._explain(check, expected, matches):
                self._report_mistakes(explanation)
            elif not matches:
                self._report_unknown_fault(check, expected, _list_missing_names(check))
                unreliable_sites.update(set(check.segment) - self.recomputer.complete_sites)

    def _check_gradients(self) -> None:
        """Check them in the order of the backward pass, in which an error spreads."""
        graph, result = self.graph, self.result
        names = [name for name in graph.parameters if name in self.port.gradient_shapes][::-1]
        names.sort(key=lambda name: -graph.find_owner(name).index)
        excluded = {
            f"{site.name}.{weight_name}"
            for mistake, sites, _ in self.recomputer.confirmed
            for site, weight_name in product(sites, mistake.affected_weights)
        }
        is_forward_known = all(fault.is_known for fault in result.faults)
        pending = [name for name in names if is_forward_known and name not in excluded]
        result.skipped_names += [GRADIENT_PREFIX + name for name in names if name not in pending]
        if not pending:
            return
        batched_check = BatchedGradientCheck(self.recomputer, pending)
        previous_site, follows_unknown_fault = graph.sites["loss"], False
        while pending:
            name = pending.pop(0)
            if batched_check.matches(name):
                follows_unknown_fault = False
            elif follows_unknown_fault:
                result.skipped_names.append(GRADIENT_PREFIX + name)
                continue
            elif explanation := self._explain_gradient(name, previous_site):
                batched_check = (
                    self._recheck_gradients(pending, explanation) if pending else batched_check
                )
            else:
                follows_unknown_fault = True
            result.compared_names.append(GRADIENT_PREFIX + name)
            previous_site = graph.find_owner(name)

    def _explain_gradient(self, name: str, previous_site: CallSite) -> Explanation | None:
        """Search the blocks from this parameter's to that of the previously checked one."""
        first, last = (_get_block(s).index for s in (self.graph.find_owner(name), previous_site))
        candidate_sites = [
            s for s in self.graph.sites.values() if first <= _get_block(s).index <= last
        ]
        actual = self.port.read_gradient(name)
        check = GradientCheck(self.recomputer, name, actual, candidate_sites)
        expected = check.compute(())
        if explanation := self._explain(check, expected, matches=False):
            self._report_mistakes(explanation)
        else:
            self._report_unknown_fault(check, expected, [])
        return explanation

    def _recheck_gradients(
        self, names: list[str], explanation: Explanation
    ) -> BatchedGradientCheck:
        """A mistake in the last layer is tried in all others at once, to save a pass for each."""
        last_layer = self.graph.model.config.num_hidden_layers - 1
        first_layer = min(self.graph.find_owner(name).layer or 0 for name in names)
        offsets = range(-1, first_layer - last_layer - 1, -1)
        repeated = [h for offset in offsets for h in self._shift_layers(explanation, offset)]
        # Where a module has another mistake, this one may have no effect, and so no evidence.
        faulty_sites = {site for h in self.recomputer.confirmed for site in h.sites}
        if (
            repeated
            and all(site.layer == last_layer for h in explanation for site in h.sites)
            and all(faulty_sites.isdisjoint(h.sites) for h in repeated)
        ):
            batched_check = BatchedGradientCheck(self.recomputer, names, repeated)
            if all(map(batched_check.matches, names)):
                self._report_mistakes(repeated)
                return batched_check
        return BatchedGradientCheck(self.recomputer, names)

    def _explain(self, check: TensorCheck, expected: Array, matches: bool) -> Explanation | None:
        """Try the mistakes of the same role in another layer, then search the table.

        The first also finds a mistake in the layers where its effect is within the tolerance.
        """
        site = check.site
        hint: Explanation = ()
        role = check.name.replace(site.name, site.role)
        if role in self.explanations:
            other_site, explanation = self.explanations[role]
            hint = self._shift_layers(explanation, (site.layer or 0) - (other_site.layer or 0))
        if (not hint and matches) or not np.isfinite(check.actual).all():
            return None
        search = MistakeSearch(check, expected)
        is_plausible = all(set(h.sites) <= set(check.candidate_sites) for h in hint)
        found = search.confirm(hint) if hint and is_plausible else None
        if not (found or matches) and self.failed_searches[role] < MAX_FAILED_SEARCHES:
            if check.cost > SLOW_CHECK_COST:
                logger.info("%s is wrong; trying the known mistakes", check.name)
            found = search.find_explanation()
            self.failed_searches[role] += not found
        if found:
            self.explanations[role] = site, found
        return found

    def _shift_layers(self, explanation: Explanation, offset: int) -> Explanation:
        """Return the same mistakes `offset` layers later, without those that are in no layer."""

        def shift_sites(sites: Sequence[CallSite]) -> Iterator[CallSite]:
            for site in sites:
                if site.layer is not None:
                    name = site.role.replace("N", str(site.layer + offset))
                    if name in self.graph.sites:
                        yield self.graph.sites[name]

        shifted = (h._replace(sites=tuple(shift_sites(h.sites))) for h in explanation)
        return tuple(hypothesis for hypothesis in shifted if hypothesis.sites)

    def _report_mistakes(self, hypotheses: Sequence[Hypothesis]) -> None:
        self.recomputer.confirmed += hypotheses
        pairs = [(site, hypothesis) for hypothesis in hypotheses for site in hypothesis.sites]
        pairs.sort(key=lambda pair: pair[0].index, reverse=hypotheses[0].mistake.is_backward)
        for site, (mistake, _, value) in pairs:
            description = mistake.describe(self.recomputer.create_context(site, value))
            self.result.faults.append(Fault(site.name, description, is_known=True))

    def _report_unknown_fault(
        self, check: TensorCheck, expected: Array, missing: list[str]
    ) -> None:
        """Describe the largest error in the first faulty row."""
        row = int(np.argmin(check.compute_error_ratios((), expected) <= 1))
        column = int(np.argmax(np.abs(expected[row] - check.actual[row])))  # a NaN comes first
        values = _format_distinctly(expected[row, column], check.actual[row, column])
        index = check.format_index(row, column)
        description = f"no known mistake matches; {index and f'at {index}, '}{values}"
        if len(missing) > MAX_LISTED_NAMES:
            missing = [*missing[: MAX_LISTED_NAMES - 2], "...", *missing[-2:]]
        if missing:
            description += f"; to narrow it down, also write {', '.join(missing)}"
        self.result.faults.append(Fault(check.site.name, description, is_known=False))
        errors = compute_rms(expected - check.actual) / compute_rms(expected)
        self.unexplained_errors.append(float(errors.max()))


def _get_block(site: CallSite) -> CallSite:
    return site.ancestors[0] if site.ancestors else site


def _list_missing_names(check: ActivationCheck) -> list[str]:
    """Return the outermost unwritten tensors between a faulty one and its inputs."""
    sites = [site for site in check.segment[:-1] if site.is_traced]
    outermost = [site for site in sites if set(sites).isdisjoint(site.ancestors)]
    duplicates = check.site.inputs if check.site.is_alias else []
    return [site.name for site in outermost if site not in duplicates]


def _format_distinctly(expected: float, actual: float) -> str:
    """Show at least 4 digits, and enough to tell the two apart."""
    digits = next((n for n in range(3, 16) if f"{expected:.{n}g}" != f"{actual:.{n}g}"), 16) + 1
    return f"expected {expected:.{digits}g}, got {actual:.{digits}g}"
