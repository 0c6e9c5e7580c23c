"""Tensor: a NumPy array and the graph node that computed it. Its methods are the `ops`."""

from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any, Self

import numpy as np

from minigpt.autograd import engine
from minigpt.autograd.aliasing import refresh_view, share_version
from minigpt.autograd.devices import Device, get_device
from minigpt.autograd.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    Operand,
    as_real_array,
    is_float,
    require_float,
)
from minigpt.autograd.engine import Edge, Node, VersionCounter
from minigpt.autograd.ops import (
    arithmetic,
    comparison,
    conversion,
    creation,
    in_place,
    indexing,
    joining,
    masking,
    products,
    random,
    reductions,
    softmax_ops,
    sorting,
    splitting,
    unary,
    views,
)
from minigpt.autograd.ops.common import normalize_dim
from minigpt.autograd.ops.in_place import make_in_place
from minigpt.autograd.printing import format_tensor
from minigpt.errors import MinigptError
from minigpt.kernels import Array, Shape
from minigpt.validation import validate_bool


def _reflect(op: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, other: op(other, x)


class Tensor:
    """An array in `.data`. After `backward`, a leaf's gradient is in `.grad`."""

    __slots__ = (
        "__weakref__",
        "_requires_grad",
        "base",
        "base_edge",
        "data",
        "grad",
        "grad_edge",
        "version",
    )
    __array_ufunc__ = None  # so that `array * tensor` calls `Tensor.__rmul__`

    data: Array
    grad: Array | None
    grad_edge: Edge | None  # the op that computed it
    version: VersionCounter
    base: Tensor | None  # for a view, the tensor that owns the memory
    base_edge: Edge | None  # and that tensor's `grad_edge` when the view was recorded

    def __init__(self, data: Operand, requires_grad: bool = False) -> None:
        """Hold float64 for a float64 array, and otherwise float32. A tensor keeps its dtype."""
        self.data, self.version = as_real_array(data, "a Tensor"), VersionCounter()
        self.grad = self.grad_edge = self.base = None
        if isinstance(data, Tensor):
            share_version(self, data)
        else:
            dtype = FLOAT64 if hasattr(data, "dtype") and self.data.dtype.char == "d" else FLOAT32
            self.data = engine.ensure_array(self.data.astype(dtype, copy=False))
        self._requires_grad = False
        self.requires_grad = requires_grad

    # The graph

    @property
    def requires_grad(self) -> bool:
        if self.base is not None and self.base.grad_edge is not self.base_edge:
            refresh_view(self)
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if validate_bool("requires_grad", value) == self.requires_grad:
            return
        if not self.is_leaf:
            raise MinigptError("requires_grad can change only on a leaf; use .detach()")
        require_float("requires_grad", self)
        self._requires_grad, self.base = value, None  # a leaf's gradient goes to no base

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        return self.grad_edge.node if self.requires_grad and self.grad_edge else None

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op computed this tensor."""
        return self.grad_fn is None

    def backward(self, grad: Operand | None = None, *, gradient: Operand | None = None) -> None:
        """Add the gradient of this tensor to `.grad` of each leaf that it was computed from.

        `grad`, which PyTorch calls `gradient`, is the gradient of the loss with respect to it.
        """
        if not self.requires_grad:
            raise MinigptError(
                "this tensor has no gradient: it was computed under no_grad(), with a cache, from "
                "float16 or int8 weights (which cannot be trained), or from no trainable tensor"
            )
        grad = gradient if grad is None else grad
        if grad is None and self.data.size != 1:
            raise MinigptError(f"backward() needs a scalar, or a gradient of shape {self.shape}")
        root_grad = np.ones_like(self.data) if grad is None else as_real_array(grad, "a gradient")
        if root_grad.shape != self.shape:
            raise MinigptError(f"the gradient has shape {root_grad.shape}, expected {self.shape}")
        engine.backward(self.grad_edge or self, root_grad)

    # Shape, dtype and device

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def device(self) -> Device:
        return get_device(self.data)

    def size(self, dim: int | None = None) -> Any:
        """Return the shape, or the size of one dimension."""
        if dim is not None and not self.ndim:
            raise MinigptError(f"shape () has no dim {dim}")
        return self.shape if dim is None else self.shape[normalize_dim(self, dim)]

    def dim(self) -> int:
        return self.data.ndim

    def numel(self) -> int:
        return self.data.size

    def stride(self, dim: int | None = None) -> Any:
        """Return the strides in elements, or that of one dimension."""
        strides = tuple(stride // self.data.itemsize for stride in self.data.strides)
        return strides if dim is None else strides[normalize_dim(self, dim)]

    def is_contiguous(self) -> bool:
        return self.data.flags.c_contiguous

    def is_floating_point(self) -> bool:
        return is_float(self.dtype)

    # Python's protocols

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __contains__(self, value: Operand) -> bool:
        return bool(self.eq(value).any())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.is_floating_point() or self.data.size != 1:
            raise TypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer")
        return int(self.item())

    def __format__(self, format_spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), format_spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    __hash__ = object.__hash__
    __repr__ = format_tensor

    # The ops

    def where(self, condition: Operand, other: Operand) -> Tensor:
        return masking.where(condition, self, other)

    @property
    def T(self) -> Tensor:
        return views.reverse_dims(self)

    @property
    def mT(self) -> Tensor:
        return views.transpose(self, -2, -1) if self.ndim else self.T

    add = arithmetic.add
    sub = arithmetic.sub
    mul = arithmetic.mul
    div = arithmetic.div
    pow = arithmetic.pow
    neg = arithmetic.neg
    remainder = arithmetic.remainder
    floor_divide = arithmetic.floor_divide
    addcmul = arithmetic.addcmul
    addcdiv = arithmetic.addcdiv
    lerp = arithmetic.lerp

    exp = unary.exp
    expm1 = unary.expm1
    log = unary.log
    log2 = unary.log2
    log10 = unary.log10
    log1p = unary.log1p
    sqrt = unary.sqrt
    rsqrt = unary.rsqrt
    sin = unary.sin
    cos = unary.cos
    tanh = unary.tanh
    sigmoid = unary.sigmoid
    erf = unary.erf
    relu = unary.relu
    abs = unary.abs
    sign = unary.sign
    floor = unary.floor
    ceil = unary.ceil
    round = unary.round
    square = unary.square
    reciprocal = unary.reciprocal

    eq = comparison.eq
    ne = comparison.ne
    lt = comparison.lt
    le = comparison.le
    gt = comparison.gt
    ge = comparison.ge
    logical_and = comparison.logical_and
    logical_or = comparison.logical_or
    logical_xor = comparison.logical_xor
    logical_not = comparison.logical_not
    bitwise_and = comparison.bitwise_and
    bitwise_or = comparison.bitwise_or
    bitwise_xor = comparison.bitwise_xor
    bitwise_not = comparison.bitwise_not
    isnan = comparison.isnan
    isinf = comparison.isinf
    isfinite = comparison.isfinite
    isclose = comparison.isclose
    allclose = comparison.allclose
    equal = comparison.equal

    masked_fill = masking.masked_fill
    maximum = masking.maximum
    minimum = masking.minimum
    clamp = masking.clamp
    clip = masking.clamp
    tril = masking.tril
    triu = masking.triu

    sum = reductions.sum
    cumsum = reductions.cumsum
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    all = reductions.all
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
    norm = reductions.norm

    softmax = softmax_ops.softmax
    log_softmax = softmax_ops.log_softmax
    logsumexp = softmax_ops.logsumexp

    argmax = sorting.argmax
    argmin = sorting.argmin
    max = sorting.max
    min = sorting.min
    argsort = sorting.argsort
    sort = sorting.sort
    topk = sorting.topk

    matmul = products.matmul
    mm = products.mm
    bmm = products.bmm
    dot = products.dot
    outer = products.outer

    reshape = views.reshape
    permute = views.permute
    transpose = views.transpose
    expand = views.expand
    view = views.view
    view_as = views.view_as
    reshape_as = views.reshape_as
    expand_as = views.expand_as
    flatten = views.flatten
    unflatten = views.unflatten
    squeeze = views.squeeze
    unsqueeze = views.unsqueeze
    movedim = views.movedim
    t = views.t

    split = splitting.split
    chunk = splitting.chunk
    unbind = splitting.unbind
    narrow = splitting.narrow
    select = splitting.select

    flip = joining.flip
    repeat = joining.repeat
    repeat_interleave = joining.repeat_interleave
    roll = joining.roll

    nonzero = indexing.nonzero
    index_select = indexing.index_select
    masked_select = indexing.masked_select
    gather = indexing.gather
    scatter = indexing.scatter

    to = conversion.to
    type_as = conversion.type_as
    clone = conversion.clone
    contiguous = conversion.contiguous
    detach = conversion.detach
    numpy = conversion.numpy
    tolist = conversion.tolist
    item = conversion.item

    new_full = creation.new_full
    new_zeros = creation.new_zeros
    new_ones = creation.new_ones

    bernoulli = random.bernoulli
    multinomial = random.multinomial
    normal_ = random.normal_
    uniform_ = random.uniform_

    copy_ = in_place.copy_
    fill_ = in_place.fill_
    zero_ = in_place.zero_
    add_ = make_in_place(add)
    sub_ = make_in_place(sub)
    mul_ = make_in_place(mul)
    div_ = make_in_place(div)
    pow_ = make_in_place(pow)
    neg_ = make_in_place(neg)
    remainder_ = make_in_place(remainder)
    floor_divide_ = make_in_place(floor_divide)
    addcmul_ = make_in_place(addcmul)
    addcdiv_ = make_in_place(addcdiv)
    lerp_ = make_in_place(lerp)
    exp_ = make_in_place(exp)
    log_ = make_in_place(log)
    sqrt_ = make_in_place(sqrt)
    tanh_ = make_in_place(tanh)
    sigmoid_ = make_in_place(sigmoid)
    relu_ = make_in_place(relu)
    abs_ = make_in_place(abs)
    masked_fill_ = make_in_place(masked_fill)
    clamp_ = make_in_place(clamp)
    tril_ = make_in_place(tril)
    triu_ = make_in_place(triu)
    scatter_ = make_in_place(scatter)
    bitwise_and_ = make_in_place(bitwise_and)
    bitwise_or_ = make_in_place(bitwise_or)
    bitwise_xor_ = make_in_place(bitwise_xor)

    __getitem__, __setitem__ = indexing.get_item, indexing.set_item
    __neg__, __abs__, __invert__ = neg, abs, bitwise_not
    __lt__, __le__, __gt__, __ge__ = lt, le, gt, ge
    __add__, __radd__, __iadd__ = add, add, add_
    __sub__, __rsub__, __isub__ = sub, _reflect(sub), sub_
    __mul__, __rmul__, __imul__ = mul, mul, mul_
    __truediv__, __rtruediv__, __itruediv__ = div, _reflect(div), div_
    __floordiv__, __rfloordiv__, __ifloordiv__ = floor_divide, _reflect(floor_divide), floor_divide_
    __mod__, __rmod__, __imod__ = remainder, _reflect(remainder), remainder_
    __pow__, __rpow__, __ipow__ = pow, _reflect(pow), pow_
    __matmul__, __rmatmul__ = matmul, _reflect(matmul)
    __and__, __rand__, __iand__ = bitwise_and, bitwise_and, bitwise_and_
    __or__, __ror__, __ior__ = bitwise_or, bitwise_or, bitwise_or_
    __xor__, __rxor__, __ixor__ = bitwise_xor, bitwise_xor, bitwise_xor_

    # Last, since these names hide Python's types in the rest of the class body.
    cpu = partialmethod(to, "cpu")
    long = partialmethod(to, INT64)
    double = partialmethod(to, FLOAT64)
    float = partialmethod(to, FLOAT32)
    bool = partialmethod(to, BOOL)
