"""Attention with any mask. Dimensions: queries L, keys S, key size E, value size V."""

import math

from minigpt.autograd import Tensor
from minigpt.autograd.dtypes import BOOL, require_float
from minigpt.errors import MinigptError
from minigpt.functional.layers import random_dropout
from minigpt.functional.self_attention import attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query [..., L, E] @ key [..., S, E].mT * scale + attn_mask) @ value [..., S, V].

    Args:
        attn_mask: Added to the scores [..., L, S]; or bools, true where a query sees a key. A query
            that sees no key gets zeros.
        is_causal: Whether query i sees only keys 0 to i.
        scale: By default 1 / sqrt(E).
        enable_gqa: Whether `key` and `value` may have fewer heads, in dimension -3.
    """
    require_float("scaled_dot_product_attention", query)
    if is_causal and attn_mask is not None:
        raise MinigptError("pass attn_mask or is_causal=True, not both")
    scale = max(query.size(-1), 1) ** -0.5 if scale is None else scale
    if is_causal and not dropout_p and _is_self_attention(query, key, value, enable_gqa):
        return attention(query, key, value, scale)

    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = (query * scale) @ key.mT  # [..., L, S]
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=BOOL).tril()
    if attn_mask is None:
        return random_dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == BOOL:
        attn_mask = scores.new_zeros(()).masked_fill(~attn_mask, -math.inf)
    require_float("attn_mask", attn_mask)
    is_fully_masked = (attn_mask == -math.inf).all(-1, keepdim=True)  # its softmax would be NaN
    probabilities = (scores + attn_mask.masked_fill(is_fully_masked, 0)).softmax(-1)
    return (random_dropout(probabilities, dropout_p) @ value).masked_fill(is_fully_masked, 0)


def _is_self_attention(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether these are the shapes that the fused `attention` takes."""
    if not (query.ndim == key.ndim == 4 and query.numel()):
        return False
    kv_head_count = key.shape[1] if enable_gqa else query.shape[1]
    return key.shape == value.shape == (query.shape[0], kv_head_count, *query.shape[2:])
