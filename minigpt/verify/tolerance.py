"""The default tolerance of each tensor in a trace, derived from float32 rounding.

Rounding errors are nearly independent, so n sequential operations have a relative error of about
sqrt(n) * 2^-24 (Higham and Mary, 2019). The errors of successive blocks add up.
"""

import math
import re
from collections.abc import Mapping

from minigpt.kernels import Shape
from minigpt.verify.trace_names import GRADIENT_PREFIX, split_decode_prefix

UNIT_ROUNDOFF = 2**-24
TERMS_PER_CHANNEL = 9  # a block's sums over C channels: 2 norms, 3 projections, and 4C in the MLP
MIN_TERM_COUNT = 8192  # covers the sums over positions, and exp and tanh, in a narrow model
SUBLAYER_FACTOR = 4  # errors inside a block are not yet diluted by the residual stream
DEFAULT_DEPTH = 4  # for files without block outputs, such as weights
MIN_LOGIT_SCALE = 8
_BLOCK_NAME = re.compile(r"(?:[^.]*\.)+?(?P<index>[0-9]{1,4})(?P<sublayer>\..+)?")


def derive_tolerances(
    shapes: Mapping[str, Shape], magnitudes: Mapping[str, float]
) -> dict[str, float]:
    """Return a bound on the relative rounding error of each tensor in `magnitudes`.

    Args:
        shapes: The shapes of all tensors in both files, which give the model's depth and width.
        magnitudes: The largest absolute value of each tensor to compare.
    """
    matches = {name: _BLOCK_NAME.fullmatch(split_decode_prefix(name).name) for name in shapes}
    blocks = {name: match for name, match in matches.items() if match}
    outputs = [name for name, match in blocks.items() if not match["sublayer"] and shapes[name]]
    hidden_size = min((shapes[name][-1] for name in outputs), default=0)
    block_error = UNIT_ROUNDOFF * math.sqrt(max(TERMS_PER_CHANNEL * hidden_size, MIN_TERM_COUNT))
    # The final norm and the output head count as one more block.
    depth = max((int(blocks[name]["index"]) + 2 for name in outputs), default=DEFAULT_DEPTH)
    logit_error = depth * block_error

    def derive_tolerance(name: str) -> float:
        if name.startswith(GRADIENT_PREFIX):
            # Softmax turns the absolute errors of two logits into a relative error.
            return 2 * logit_error * max(magnitudes.get("logits", 0), MIN_LOGIT_SCALE)
        if name == "loss":
            # A loss near zero is the difference of two larger numbers.
            return logit_error / min(magnitudes[name] or 1, 1)
        if outputs and (block := blocks.get(name)):
            factor = SUBLAYER_FACTOR if block["sublayer"] else 1
            return factor * (int(block["index"]) + 1) * block_error
        return logit_error

    return {name: derive_tolerance(name) for name in magnitudes}
