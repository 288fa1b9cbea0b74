"""Subjects that torch's databases leave thin: attention masks, optimizers, long sums and casts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from devicehub.suite.samples.sample import FLOATS, Sample, Subject

OPTIMIZERS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "AdamW": {},
}
Make = Callable[..., torch.Tensor]


def subjects() -> list[Subject]:
    return [
        _subject("attention.masks", _attention, "scaled_dot_product_attention"),
        _subject("matmul.long", _long_products, "mm", "bmm", "addmm", "linear", "matmul"),
        _subject("convolution.wide", _wide_convolutions, "convolution"),
        *(
            replace(_subject(f"training.{name}", calls, *aliases), thorough=True)
            for name, calls, *aliases in (
                ("options", _options, "embedding_dense_backward"),
                ("long_sums", _long_sums),
                ("casts", _casts, "_to_copy", "copy_"),
            )
        ),
        *(
            _optimizer(name, {**options, way: True})
            for name, options in OPTIMIZERS.items()
            for way in ("foreach", "fused")
        ),
    ]


def _subject(name: str, calls: Callable[[Make], Iterator[Sample]], *aliases: str) -> Subject:
    def samples(dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        return calls(lambda *shape: torch.randn(shape, dtype=dtype, requires_grad=requires_grad))

    return Subject(name, "extra", samples, FLOATS, FLOATS, aliases=aliases)


def _attention(make: Make) -> Iterator[Sample]:
    batch, heads = 2, 4
    for queries, keys, width in ((16, 16, 32), (5, 19, 16), (1, 33, 64), (19, 5, 8)):
        inputs = tuple(make(batch, heads, length, width) for length in (queries, keys, keys))
        options: list[dict[str, Any]] = [{}, {"is_causal": True}, {"scale": 0.3}]
        for shape in (
            (queries, keys),
            (batch, 1, 1, keys),
            (batch, 1, queries, keys),
            (1, heads, queries, keys),
            (batch, heads, queries, keys),
        ):
            allowed = torch.rand(shape) < 0.6
            allowed[..., 0] = True
            additive = torch.zeros(shape, dtype=inputs[0].dtype).masked_fill(~allowed, -torch.inf)
            options += [{"attn_mask": mask} for mask in (allowed, additive, make(*shape))]
        blind = torch.ones(queries, keys, dtype=torch.bool).tril(-1)
        options.append({"attn_mask": blind})
        for kwargs in options:
            yield Sample(F.scaled_dot_product_attention, inputs, kwargs)
        grouped = (inputs[0], *(make(batch, 2, keys, width) for _ in range(2)))
        yield Sample(
            F.scaled_dot_product_attention, grouped, {"enable_gqa": True, "is_causal": True}
        )


def _long_products(make: Make) -> Iterator[Sample]:
    yield Sample(torch.mm, (make(17, 2051), make(2051, 33)))
    yield Sample(F.linear, (make(2, 9, 2048), make(48, 2048), make(48)))
    yield Sample(torch.bmm, (make(3, 5, 2049), make(3, 2049, 18)))
    yield Sample(torch.mv, (make(35, 4099), make(4099)))


def _wide_convolutions(make: Make) -> Iterator[Sample]:
    """With more channels than one block of a blocked format holds."""
    for groups, stride in itertools.product((1, 2, 34), (1, 2)):
        inputs = (make(2, 34, 7, 6), make(34, 34 // groups, 3, 3), make(34))
        yield Sample(F.conv2d, inputs, {"stride": stride, "padding": 1, "groups": groups})
    yield Sample(F.conv_transpose2d, (make(2, 18, 4, 5), make(18, 20, 3, 2)), {"stride": 2})
    yield Sample(F.conv3d, (make(1, 18, 4, 5, 4), make(20, 18, 2, 3, 2)))


def _options(make: Make) -> Iterator[Sample]:
    """The arguments that training relies on, which a few random samples seldom include."""
    tokens, labels = torch.randint(4, (3, 40)), torch.arange(24) % 5
    more: dict[str, Any]
    for more in ({"padding_idx": 0}, {"padding_idx": 2}, {"scale_grad_by_freq": True}):
        yield Sample(F.embedding, (tokens, make(4, 8)), more)
    yield Sample(F.embedding_bag, (tokens, make(4, 8)), {"padding_idx": 1})
    weight = make(5).detach().abs()
    for more in ({"ignore_index": 1}, {"label_smoothing": 0.1}, {"weight": weight}):
        yield Sample(F.cross_entropy, (make(24, 5), labels), more)
    yield Sample(F.cross_entropy, (make(24, 5), labels.where(labels > 1, -100)))
    for eps, scale in ((1e-5, 1.0), (1e-5, 3e-3), (0.1, 1.0)):
        x = (make(4, 8, 32) * scale).detach().requires_grad_(make().requires_grad)
        yield Sample(F.layer_norm, (x, (32,), make(32), make(32), eps))
        yield Sample(F.rms_norm, (x, (32,), make(32), eps))
        yield Sample(F.group_norm, (x, 2, make(8), make(8), eps))
        running = make(8).detach(), make(8).detach().abs() * scale**2
        for training in (True, False):
            yield Sample(F.batch_norm, (x, *running, make(8), make(8), training, 0.3, eps))
    for approximate in ("none", "tanh"):
        yield Sample(F.gelu, (make(64, 64),), {"approximate": approximate})
    for combine in (torch.add, torch.sub):
        yield Sample(combine, (make(50), make(50)), {"alpha": -0.3})
    for function in (torch.addcmul, torch.addcdiv):
        yield Sample(function, (make(50), make(50), make(50).detach().abs() + 1), {"value": -0.3})
    for more in ({"scale": 0.6}, {"is_causal": True}):
        yield Sample(F.scaled_dot_product_attention, tuple(make(2, 2, 9, 16) for _ in "qkv"), more)
    # Equal keys keep their order, and each of the values at one index is added.
    keys = tokens.to(weight.dtype)
    yield Sample(lambda x: x.sort(stable=True).indices, (keys,))
    yield Sample(torch.index_add, (make(4, 8), 0, tokens[0], make(40, 8)))
    yield Sample(torch.scatter_add, (make(3, 4), 1, tokens, make(3, 40)))
    yield Sample(torch.index_put, (make(4), [tokens[0]], make(40), True))
    yield Sample(
        torch.ops.aten.native_dropout_backward, (make(40, 50), torch.rand(40, 50) < 0.9, 1 / 0.9)
    )
    # Gradients in float16 are often subnormal.
    small, large = (make(2, 16, 16).detach() * 2.0**power for power in (-18, 10))
    for product in (
        torch.bmm,
        lambda a, b: a[0] @ b[0],
        lambda a, b: F.linear(a, b[0], b[0, 0] * 0),
        lambda a, b: F.conv1d(a, b),
    ):
        yield Sample(product, (small, large.requires_grad_(make().requires_grad)))
    yield Sample(F.avg_pool2d, (make(2, 3, 7, 7), 3, 2, 1, True, False))
    yield Sample(torch.addmm, (make(9), make(7, 33), make(33, 9)), {"beta": 0.5, "alpha": -2})


def _long_sums(make: Make) -> Iterator[Sample]:
    """Positive terms, which a narrow accumulator stops taking in."""
    x = (make(2, 20_011) / 8 + 0.5).detach().requires_grad_(make().requires_grad)
    function: Callable[..., Any]
    for function in (
        torch.sum,
        torch.mean,
        torch.var,
        torch.softmax,
        torch.log_softmax,
        torch.norm,
    ):
        yield Sample(function, (x,), {"dim": -1})
    for function in (torch.sum, torch.mean, torch.linalg.vector_norm):
        yield Sample(function, (x,))
    yield Sample(torch.sum, (make(1024, 64), 0))
    yield Sample(F.layer_norm, (x, x.shape[1:]))


def _casts(make: Make) -> Iterator[Sample]:
    x = make(40, 50)
    # Halfway between two neighbours of float16 or bfloat16, where a tie goes to the even one.
    ties = (1 + torch.arange(2048) * 2.0**-11).to(x.dtype)
    for values, dtype in itertools.product((x, ties, x.detach() * 1e-6, ties * 4e4), FLOATS):
        yield Sample(torch.Tensor.to, (values, dtype), name="to", refusal_binds=False)


def _optimizer(name: str, options: dict[str, Any]) -> Subject:
    def steps(weights: list[torch.Tensor], gradients: list[torch.Tensor], **more: Any) -> None:
        # Fused kernels want a gradient laid out as its parameter is, as autograd's are.
        parameters = [weight.clone() for weight in weights]
        optimizer = getattr(torch.optim, name)(parameters, lr=0.1, **options, **more)
        for scale in (1.0, -0.5):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(gradient * scale)
            optimizer.step()
        for weight, parameter in zip(weights, parameters, strict=True):
            weight.copy_(parameter)

    def samples(dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        for more in ({"weight_decay": 0.0}, {"weight_decay": 0.1}, {"maximize": True}):
            shapes = ((5, 7), (33,), (), (2, 3, 4, 5))
            lists = tuple([torch.randn(shape, dtype=dtype) for shape in shapes] for _ in range(2))
            yield Sample(steps, lists, more)

    way = "fused" if "fused" in options else "foreach"
    aliases = [f"_fused_{name.lower()}"] if way == "fused" else []
    dtypes = (torch.float32, torch.bfloat16, torch.float64)
    return Subject(f"optim.{name}.{way}", "extra", samples, dtypes, aliases=aliases)
