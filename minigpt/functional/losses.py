"""Loss functions with PyTorch's options. Classes are on the last dimension."""

from minigpt.autograd import Tensor
from minigpt.autograd.dtypes import INT64, as_operand
from minigpt.errors import MinigptError
from minigpt.functional.activations import softplus
from minigpt.functional.fused_losses import IGNORE_INDEX, mean_cross_entropy
from minigpt.functional.ids import Ids, as_id_array
from minigpt.validation import reject_value, validate_choice, validate_float

REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Tensor,
    targets: Ids,
    weight: Tensor | None = None,
    *,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(logits [..., V])[target], by default averaged over the targets not ignored.

    Args:
        targets: Class ids [...], or a tensor of probabilities [..., V].
        weight: A factor [V] for each class.
        label_smoothing: The fraction of the target that is uniform (Szegedy et al., 2016).
    """
    has_probabilities = isinstance(targets, Tensor) and targets.is_floating_point()
    if not (has_probabilities or label_smoothing) and weight is None and reduction == "mean":
        return mean_cross_entropy(logits, targets, ignore_index)
    smoothing = validate_float("label_smoothing", label_smoothing, maximum=1, interval="[]")
    log_probs = logits.log_softmax(-1)
    if not (isinstance(targets, Tensor) and has_probabilities):
        return _reduce_nll(log_probs, targets, weight, ignore_index, reduction, smoothing)
    if targets.shape != logits.shape:
        raise MinigptError(
            f"targets must be integers, or probabilities of shape {logits.shape}, got "
            f"{targets.dtype} of shape {targets.shape}"
        )
    probabilities = targets * (1 - smoothing) + smoothing / logits.size(-1)
    return _reduce(-(_apply_class_weights(log_probs, weight) * probabilities).sum(-1), reduction)


def nll_loss(
    log_probs: Tensor,
    targets: Ids,
    weight: Tensor | None = None,
    *,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood: `cross_entropy` after its `log_softmax`."""
    return _reduce_nll(log_probs, targets, weight, ignore_index, reduction, smoothing=0)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduce((input - target) ** 2, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduce((input - target).abs(), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """-target * log(sigmoid(input)) - (1 - target) * log(1 - sigmoid(input))."""
    if target.shape != input.shape:
        raise MinigptError(f"target must have shape {input.shape}, got {target.shape}")
    positive = target if pos_weight is None else target * pos_weight
    # Beyond 40, softplus(x) equals x even in float64.
    losses = positive * softplus(-input, 1, 40) + (1 - target) * softplus(input, 1, 40)
    return _reduce(losses if weight is None else losses * weight, reduction)


def _reduce_nll(
    log_probs: Tensor,
    targets: Ids,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    array = as_id_array(targets)
    if array.shape != log_probs.shape[:-1] or array.dtype.kind not in "iu":
        reject_value("targets", array, f"integers of shape {log_probs.shape[:-1]}")
    is_ignored = array == ignore_index
    ids = as_operand(array, INT64, log_probs).masked_fill(is_ignored, 0)
    weighted = _apply_class_weights(log_probs, weight)
    losses = -weighted.gather(-1, ids.unsqueeze(-1)).squeeze(-1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * weighted.mean(-1)
    losses = losses.masked_fill(is_ignored, 0)
    if reduction != "mean":
        return _reduce(losses, reduction)
    target_weights = losses.new_ones(ids.shape) if weight is None else weight[ids]
    return losses.sum() / target_weights.masked_fill(is_ignored, 0).sum()


def _apply_class_weights(log_probs: Tensor, weight: Tensor | None) -> Tensor:
    if weight is not None and weight.shape != log_probs.shape[-1:]:
        raise MinigptError(f"weight must have shape {log_probs.shape[-1:]}, got {weight.shape}")
    return log_probs if weight is None else log_probs * weight


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if validate_choice("reduction", reduction, REDUCTIONS) == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()
