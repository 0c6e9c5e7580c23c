"""The tensors that a port wrote, matched to the model's modules. T positions, H heads."""

import math
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats.safetensors_io import get_numpy_dtype
from minigpt.kernels import Array, Shape
from minigpt.validation import format_value
from minigpt.verify.diagnosis.graph import CallSite, ModuleGraph
from minigpt.verify.trace_files import open_trace, read_numbers
from minigpt.verify.trace_names import GRADIENT_PREFIX, normalize_names, split_decode_prefix
from minigpt.verify.unfused_attention import AttentionProbabilities

SAMPLE_SIZE = 256  # values of each tensor, from which the precision is inferred
MIN_DISTINCT_VALUES = 4  # fewer may be exact in any precision, as zeros and ones are


class Activation(NamedTuple):
    rows: Array  # [T, width]
    is_written: Array  # [T]; a port may write only the last position, or only decoding steps


class PortTrace:
    """Checks the names and shapes in a file. `load_activations` then reads all but gradients."""

    def __init__(self, path: Path, vocab_size: int, context: int) -> None:
        self.path, self._file = path, open_trace(path)
        self._names = normalize_names(self._file.shapes)
        self.ids = self._read_ids(vocab_size, context)  # [1, T]
        self.token_count = self.ids.shape[1]
        self.activations: dict[CallSite, Activation] = {}
        self.gradient_shapes: dict[str, Shape] = {}  # by parameter name
        self.ignored_names: list[str] = []
        self.decode_start: int | None = None  # the position of the first cached decoding step
        self._linear_weight_names: set[str] = set()
        self._is_out_in: bool | None = None

    def load_activations(self, graph: ModuleGraph) -> None:
        chunks = []
        linear_sites = (s for s in graph.sites.values() if isinstance(s.module, nn.Linear))
        self._linear_weight_names = {f"{site.name}.weight" for site in linear_sites}
        for full_name, stored_name in self._names.items():
            position, name = split_decode_prefix(full_name)
            parameter_name = full_name.removeprefix(GRADIENT_PREFIX)
            if parameter_name != full_name and parameter_name in graph.parameters:
                self._add_gradient(parameter_name, graph.parameters[parameter_name].shape)
            elif (site := graph.sites.get(name)) and site.is_traced and self._has_site(full_name):
                chunks.append((site, position, stored_name))
            elif full_name != "ids":
                self.ignored_names.append(stored_name)
        if not (chunks or self.gradient_shapes):
            example = "".join(f", not {format_value(name)}" for name in self.ignored_names[:1])
            raise MinigptError(
                f"{self.path} has no tensor of this model; use the names of a trace, such as "
                f"'logits'{example}"
            )
        self.decode_start = min((p for _, p, _ in chunks if p is not None), default=None)
        for site, position, stored_name in sorted(chunks, key=lambda chunk: chunk[0].index):
            self._add_rows(site, position, stored_name)

    def read_gradient(self, parameter_name: str, expected: Array | None = None) -> Array:
        """Return a gradient in the model's layout. A port's may be PyTorch's [out, in].

        For square weights and flat buffers, the first linear weight with an `expected` decides.
        """
        array = self._read_floats(self._names[GRADIENT_PREFIX + parameter_name])
        shape = self.gradient_shapes[parameter_name]
        as_stored, transposed = array.reshape(shape), array.reshape(shape[::-1]).T
        is_linear = parameter_name in self._linear_weight_names
        if is_linear and self._is_out_in is None and expected is not None:
            correlations = [abs(np.vdot(x, expected)) for x in (as_stored, transposed)]
            self._is_out_in = bool(correlations[1] > correlations[0])
        if len(set(stored_shape := _squeeze(array.shape))) == 2:
            return as_stored if stored_shape == shape else transposed
        return transposed if is_linear and self._is_out_in else as_stored

    def detect_precision(self) -> str:
        """Return the coarsest format that holds every value of some computed tensor exactly."""
        # An embedding is only copied from the weights, which are often stored in bfloat16.
        samples = [
            activation.rows[activation.is_written][-1, :SAMPLE_SIZE]
            for site, activation in self.activations.items()
            if site.inputs
        ]
        if not samples and self.gradient_shapes:
            smallest = min(self.gradient_shapes, key=lambda n: math.prod(self.gradient_shapes[n]))
            samples = [
                self._read_floats(self._names[GRADIENT_PREFIX + smallest]).ravel()[:SAMPLE_SIZE]
            ]
        samples = [x[np.isfinite(x)] for x in samples]
        samples = [x for x in samples if len(np.unique(x)) >= MIN_DISTINCT_VALUES]
        for precision in "bfloat16", "float16":
            dtype = get_numpy_dtype(precision)
            if any(np.array_equal(x.astype(dtype).astype(x.dtype), x) for x in samples):
                return precision
        return "float32"

    def _has_site(self, full_name: str) -> bool:
        """A decoding step or a single token has no loss."""
        is_loss = split_decode_prefix(full_name).name == "loss"
        return not is_loss or (full_name == "loss" and self.token_count > 1)

    def _read_ids(self, vocab_size: int, context: int) -> Array:
        if "ids" not in self._names:
            raise MinigptError(f"{self.path} has no tensor 'ids'; write the port's token ids too")
        shape = self._file.shapes[stored_name := self._names["ids"]]
        if len(_squeeze(shape)) > 1 or not 1 <= math.prod(shape) <= context:
            self._reject_shape(stored_name, f"one sequence of 1 to {context} tokens")
        ids = self._read_floats(stored_name).reshape(1, -1)
        if not (is_valid := (ids >= 0) & (ids < vocab_size) & (ids == np.floor(ids))).all():
            raise MinigptError(
                f"{self.path}: 'ids' must be integers in [0, {vocab_size}), got "
                f"{ids[~is_valid][0]:.10g}; check the model, and the dtype of the ids"
            )
        return ids.astype(np.int64)

    def _add_gradient(self, parameter_name: str, shape: Shape) -> None:
        stored_name = self._names[GRADIENT_PREFIX + parameter_name]
        stored_shape = _squeeze(self._file.shapes[stored_name])
        if stored_shape not in map(_squeeze, (shape, shape[::-1], (math.prod(shape),))):
            self._reject_shape(stored_name, str(list(shape)))
        if self.token_count < 2:
            raise MinigptError(f"{self.path} has gradients, but a loss needs at least 2 tokens")
        self.gradient_shapes[parameter_name] = shape

    def _add_rows(self, site: CallSite, position: int | None, stored_name: str) -> None:
        row_count = 1 if site.name == "loss" else self.token_count
        if position is not None and position >= row_count:
            raise MinigptError(
                f"{self.path} has {format_value(stored_name)}, but only {row_count} ids; "
                "write the ids of the decoding steps too"
            )
        if position is not None:
            positions = range(position, position + 1)
        elif self.decode_start is None or site.name == "loss":
            positions = range(row_count)
        else:
            positions = range(self.decode_start)
        if isinstance(site.module, AttentionProbabilities):
            rows = self._read_probabilities(stored_name, positions, site.width)
        else:
            rows = self._read_rows(stored_name, positions, site)
        if site not in self.activations:
            all_rows = np.zeros((row_count, rows.shape[1]), rows.dtype)
            self.activations[site] = Activation(all_rows, np.zeros(row_count, bool))
        written = slice(positions.stop - len(rows), positions.stop)
        self.activations[site].rows[written] = rows
        self.activations[site].is_written[written] = True

    def _read_rows(self, stored_name: str, positions: range, site: CallSite) -> Array:
        """Return the rows of `positions`, or of the last of them if the port wrote only that."""
        shape, row_count = _squeeze(self._file.shapes[stored_name]), len(positions)
        size, expected = math.prod(shape), f"[{row_count}, {site.width}]"
        if row_count and size == site.width:
            return self._read_floats(stored_name).reshape(1, -1)
        if row_count and size == row_count * site.width:
            if site.is_per_head and shape == (site.token_shape[1], row_count, site.token_shape[3]):
                if shape[0] == row_count:
                    self._reject_shape(stored_name, f"{expected}: its heads may be either axis")
                heads = self._read_floats(stored_name).reshape(shape)  # [H, T, D]
                return heads.swapaxes(0, 1).reshape(row_count, -1)
            if len(shape) == 1 or shape[0] == row_count:
                return self._read_floats(stored_name).reshape(row_count, -1)
        is_loss = site.name == "loss"
        self._reject_shape(
            stored_name, "one number" if is_loss else f"{expected}, a row for each id"
        )

    def _read_probabilities(self, stored_name: str, positions: range, head_count: int) -> Array:
        """[H, queries, keys so far] -> [queries, H * T]."""
        shape = head_count, len(positions), positions.stop
        valid_shapes = map(_squeeze, (shape, (math.prod(shape),)))
        if not positions or _squeeze(self._file.shapes[stored_name]) not in valid_shapes:
            self._reject_shape(stored_name, f"{list(shape)}: heads, queries and keys")
        by_position = self._read_floats(stored_name).reshape(shape).swapaxes(0, 1)
        padding = (0, 0), (0, 0), (0, self.token_count - positions.stop)
        return np.pad(by_position, padding).reshape(len(positions), -1)

    def _read_floats(self, stored_name: str) -> Array:
        array = read_numbers(self._file, stored_name)
        if array.dtype.kind == "c":
            raise MinigptError(f"{self.path}: tensor {stored_name!r} is complex; write it as reals")
        return array.astype(np.promote_types(array.dtype, np.float32), copy=False)

    def _reject_shape(self, stored_name: str, expected: str) -> NoReturn:
        shape = format_value(list(self._file.shapes[stored_name]))
        raise MinigptError(
            f"{self.path}: tensor {format_value(stored_name)} has shape {shape}, "
            f"expected {expected}"
        )


def _squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
