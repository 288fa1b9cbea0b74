"""ATen's operators in JAX. Each gets the call and the schema's arguments."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from devicehub.plugin import Declined

from .runtime import DIVISION, INDEX, dtype_of

Ints = list[int]


class Call(NamedTuple):
    #: The result's shape and dtype, or several such. The result is cast to that dtype.
    out: Any
    faults: list[Array]
    #: Whether another call reads the first operand too.
    shared: bool

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.out.dtype)

    def fail_if(self, wrong: Array, fault: int) -> None:
        self.faults.append(wrong.any().astype(np.int32) * fault)


def cast(x: Any, dtype: np.dtype) -> Array:
    if jnp.iscomplexobj(x) and dtype.kind != "c":
        x = x != 0 if dtype.kind == "b" else x.real
    if (
        dtype.kind in "iu"
        and dtype.itemsize < 4
        and jnp.issubdtype(jnp.result_type(x), np.floating)
    ):
        x = lax.convert_element_type(x, np.int64)  # torch wraps round, where XLA would saturate
    return lax.convert_element_type(x, dtype)


def widened(dtype: np.dtype) -> np.dtype:
    return np.dtype("float32") if dtype.name in ("float16", "bfloat16") else dtype


def wide(x: Any) -> Any:
    return cast(x, widened(x.dtype)) if hasattr(x, "dtype") and not x.weak_type else x


def pointwise(function: Callable[..., Array], kinds: str = "biufc") -> Callable[..., Array]:
    """``kinds`` are NumPy's letters for the dtypes that it takes."""

    def compute(call: Call, *args: Any, **kwargs: Any) -> Array:
        args = tuple(map(wide, args))
        if args[0].dtype.kind not in kinds:
            raise Declined(f"it does not take {args[0].dtype}")
        if function in (jnp.fmod, jnp.floor_divide) and args[0].dtype.kind != "f":
            call.fail_if(args[1] == 0, DIVISION)
        return function(*args, **kwargs)

    return compute


def times(x: Array, number: Any) -> Array:
    return x if isinstance(number, int) and number == 1 else x * cast(number, x.dtype)


def lerp(start: Array, end: Array, weight: Any) -> Array:
    weight, gap = cast(weight, start.dtype), end - start
    return jnp.where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def saturating(near_zero: Callable[..., Array], gap: Callable[..., Array]) -> Callable[..., Array]:
    """XLA's tanh and erf are several roundings off near 1, where callers subtract them from 1."""
    return pointwise(
        lambda x: jnp.where(abs(x) < 1, near_zero(x), jnp.copysign(1 - gap(abs(x)), x)), "f"
    )


def arange(call: Call, start: Any, end: Any, step: Any, **_: Any) -> Array:
    working = np.dtype(np.int64 if call.dtype.kind in "iu" else np.float64)
    return lax.iota(working, call.out.shape[0]) * cast(step, working) + cast(start, working)


def uniform(call: Call, x: Array, low: Any, high: Any, generator: list[Array]) -> Array:
    if x.dtype not in (np.float32, np.float64):
        raise Declined(f"it does not take {x.dtype}")
    state, digits = jnp.stack(generator).astype(np.uint64), np.finfo(x.dtype).nmant + 1
    philox = lax.RandomAlgorithm.RNG_PHILOX
    _, bits = lax.rng_bit_generator(state, x.shape, np.dtype(f"u{x.itemsize}"), philox)
    drawn = (bits >> (8 * x.itemsize - digits)).astype(x.dtype) * 2.0**-digits * (high - low) + low
    return jnp.where(drawn < high, drawn, low)


def matmul(call: Call, a: Array, b: Array) -> Array:
    if a.dtype == bool:
        raise Declined("it does not take bool")
    return jnp.matmul(a, b, precision="highest", preferred_element_type=widened(a.dtype))


def reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(call: Call, x: Array, dims: Ints | None, *_: Any, **__: Any) -> Array:
        axes = tuple(dims) if dims and x.ndim else None
        return function(wide(cast(x, call.dtype)), axes).reshape(call.out.shape)

    return reduce


def sort(call: Call, x: Array, *, stable: bool, dim: int, descending: bool) -> tuple[Array, Array]:
    if x.dtype.kind == "c":
        raise Declined("complex numbers have no order")
    rows = jnp.atleast_1d(x)
    order = jnp.argsort(rows, dim, stable=True, descending=descending)
    return jnp.take_along_axis(rows, order, dim).reshape(x.shape), order.reshape(x.shape)


def slice_scatter(call: Call, x: Array, part: Array, dim: int, start: int, *_: int) -> Array:
    if call.shared:  # XLA's CPU can fuse a read into an update in place, which then overtakes it
        before, _old, after = jnp.split(x, [start, start + part.shape[dim]], dim)
        return lax.concatenate([before, part, after], dim)
    return lax.dynamic_update_slice_in_dim(x, part, start, dim, allow_negative_indices=False)


def checked(call: Call, index: Array, size: int) -> Array:
    call.fail_if((index < 0) | (index >= size), INDEX)
    return index


def places(call: Call, x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """The coordinates that ``gather`` reads and ``scatter`` writes."""
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = checked(call, index, x.shape[dim])
    return tuple(grid)


def gather(call: Call, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    x, index = jnp.atleast_1d(x, index)
    return x.at[places(call, x, dim, index)].get(**CLIPPED).reshape(call.out.shape)


def scatter(how: str, call: Call, x: Array, dim: int, index: Array, source: Array) -> Array:
    if not index.size:
        return x
    x, index, source = jnp.atleast_1d(x, index, source)
    source = lax.slice(source, [0] * index.ndim, index.shape)
    if how == "add":
        x, source, how = wide(x), wide(source), "max" if x.dtype == bool else how
    target = x.at[places(call, x, dim, index)]
    return getattr(target, how)(source, **CLIPPED).reshape(call.out.shape)


def slices(call: Call, x: Array, dim: int, index: Array) -> Any:
    return x.at[(slice(None),) * (dim % x.ndim) + (checked(call, index.ravel(), x.shape[dim]),)]


def index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    return slices(call, jnp.atleast_1d(x), dim, index).get(**CLIPPED).reshape(call.out.shape)


def index_add(call: Call, x: Array, dim: int, index: Array, source: Array, alpha: Any) -> Array:
    target = slices(call, wide(jnp.atleast_1d(x)), dim, index)
    add = target.max if x.dtype == bool else target.add
    return add(times(wide(source), alpha), **CLIPPED).reshape(x.shape)


def cat(call: Call, parts: list[Array], dim: int = 0) -> Array:
    parts = [cast(part, call.dtype) for part in parts if part.size]
    return lax.concatenate(parts, dim % len(call.out.shape))


def convolution(call: Call, x: Array, weight: Array, bias: Array | None, *settings: Any) -> Array:
    *steps, transposed, _, groups = settings
    if transposed or not jnp.issubdtype(x.dtype, np.floating) or not (x.size and weight.size):
        raise Declined("it takes only plain convolutions of floats")
    stride, padding, dilation = (each * ((x.ndim - 2) // len(each)) for each in steps)
    options = {"rhs_dilation": dilation, "feature_group_count": groups, "precision": "highest"}
    y = lax.conv_general_dilated(
        wide(x), wide(weight), stride, [(n, n) for n in padding], **options
    )
    return y if bias is None else y + wide(bias).reshape(-1, *[1] * (x.ndim - 2))


def convolution_backward(call: Call, grad: Array, x: Array, weight: Array, *rest: Any) -> Any:
    def forward(*operands: Array) -> Array:
        return convolution(call, *operands, *rest[1:-1])

    return jax.vjp(forward, x, weight, jnp.zeros(grad.shape[1], x.dtype))[1](wide(grad))


CLIPPED: dict[str, Any] = {"mode": "clip", "wrap_negative_indices": False}
FUNCTIONS = ["sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erfc"]
TABLE: dict[str, Callable[..., Any]] = {
    "view": lambda call, x, shape: lax.reshape(x, call.out.shape),
    "view.dtype": lambda call, x, dtype: x.view(call.dtype),
    "permute": lambda call, x, order: lax.transpose(x, [dim % x.ndim for dim in order]),
    "expand": lambda call, x, *_, **__: jnp.broadcast_to(x, call.out.shape),
    "slice.Tensor": lambda call, x, dim, start, end, step: lax.slice_in_dim(x, start, end, 1, dim),
    "slice_scatter": slice_scatter,
    "_to_copy": lambda call, x, **_: x,
    "full": lambda call, shape, number, **_: lax.broadcast(cast(number, call.dtype), shape),
    "arange.start_step": arange,
    "uniform": uniform,
    "add.Tensor": pointwise(lambda a, b, alpha: a + times(b, alpha)),
    "sub.Tensor": pointwise(lambda a, b, alpha: a - times(b, alpha), "iufc"),
    "mul.Tensor": pointwise(jnp.multiply),
    "div.Tensor": pointwise(jnp.divide, "f"),
    "addcmul": pointwise(lambda x, a, b, value: x + times(a, value) * b, "f"),
    "addcdiv": pointwise(lambda x, a, b, value: x + times(a, value) / b, "f"),
    "lerp.Scalar": pointwise(lerp, "f"),
    "neg": pointwise(lax.neg, "if"),
    "abs": pointwise(lax.abs, "if"),
    "floor": pointwise(lax.floor, "f"),
    "maximum": pointwise(jnp.maximum, "biuf"),
    "minimum": pointwise(jnp.minimum, "biuf"),
    "fmod.Tensor": pointwise(jnp.fmod, "iuf"),
    "floor_divide": pointwise(jnp.floor_divide, "iu"),
    "pow.Tensor_Tensor": pointwise(jnp.power, "f"),
    "atan2": pointwise(jnp.arctan2, "f"),
    "bitwise_and.Tensor": pointwise(jnp.bitwise_and, "biu"),
    "bitwise_or.Tensor": pointwise(jnp.bitwise_or, "biu"),
    "bitwise_not": pointwise(lax.bitwise_not, "biu"),
    "eq.Tensor": pointwise(jnp.equal),
    "ne.Tensor": pointwise(jnp.not_equal),
    "lt.Tensor": pointwise(jnp.less, "biuf"),
    "le.Tensor": pointwise(jnp.less_equal, "biuf"),
    **{name: pointwise(getattr(lax, name), "f") for name in FUNCTIONS},
    "tanh": saturating(lax.tanh, lambda x: 2 / (lax.exp(2 * x) + 1)),
    "erf": saturating(lax.erf, lax.erfc),
    "where.self": lambda call, condition, a, b: jnp.where(condition, a, b),
    "mm": matmul,
    "bmm": matmul,
    "sum.dim_IntList": reduction(jnp.sum),
    "amax": reduction(jnp.max),
    "sort.stable": sort,
    "gather": gather,
    "scatter.src": functools.partial(scatter, "set"),
    "scatter_add": functools.partial(scatter, "add"),
    "index_select": index_select,
    "index_add": index_add,
    "cat": cat,
    "convolution": convolution,
    "convolution_backward": convolution_backward,
}
OPERATORS = {f"aten::{name}": function for name, function in TABLE.items()}
