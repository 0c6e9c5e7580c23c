"""The gated recurrent unit (Cho et al., 2014). Dimensions: positions T, hidden size H."""

from minigpt.autograd import Tensor
from minigpt.autograd.ops.joining import stack
from minigpt.functional.layers import linear


def gru(
    x: Tensor,
    hidden: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensor:
    """Run from hidden [..., H] over x [T, ..., in]. Return each new state, as [T, ..., H].

    weight_ih [in, 3H] and weight_hh [H, 3H] hold the reset, update and candidate weights, in order.
    """
    states = []
    for input_gates in linear(x, weight_ih, bias_ih):
        x_reset, x_update, x_candidate = input_gates.chunk(3, -1)
        h_reset, h_update, h_candidate = linear(hidden, weight_hh, bias_hh).chunk(3, -1)
        reset, update = (x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid()
        candidate = (x_candidate + reset * h_candidate).tanh()
        states.append(hidden := candidate.lerp(hidden, update))
    return stack(states)
