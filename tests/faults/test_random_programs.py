"""Random programs of views, writes, format casts, resizes and streams, beside the CPU.

Values are small whole numbers, so the two must agree exactly. Statements come again with other
values, some of which fail, and every kept plan is checked against a new one.
"""

import random
import warnings

import pytest
import torch
from on_device import checked_plans

import devicehub
from devicehub import formats

NPU_FORMATS = [None, 0, 2, 3, 4, 29, 32, 33]
DTYPES = [torch.float32, torch.float32, torch.float16, torch.int32, torch.int64]


def random_shape(draw):
    return [draw.choice([1, 2, 3, 4, 17]) for _ in range(draw.choice([0, 1, 2, 2, 3, 4, 4, 5]))]


def random_view(draw, x):
    if x.dim() == 0:
        return "x[None]"
    dim, other = draw.randrange(x.dim()), draw.randrange(x.dim())
    size = x.shape[dim]
    start = draw.randint(0, max(size - 1, 0))
    return draw.choice(
        [
            f"x.transpose({dim}, {other})",
            f"x.narrow({dim}, {start}, {draw.randint(min(size, 1), size - start)})",
            f"x[{':, ' * dim}{start}::2]",
            f"x.select({dim}, {start})",
            f"x.unsqueeze({dim})",
            f"x.unsqueeze({dim}).expand({[*x.shape[:dim], 2, *x.shape[dim:]]})",
            f"x.diagonal(0, {dim}, {other})",
            "x.view(-1)",
            "x.detach()",
        ]
    )


def random_statement(draw, x):
    """Source that reads ``x``, ``y`` (any tensor) and ``like`` (fresh values in x's shape)."""
    return draw.choice(
        [
            *[random_view(draw, x)] * 6,
            *["x + like", "x.clone()", "x.contiguous()", "x.sum(-1).remainder(7)", "x.flip(-1)"],
            *["x.maximum(y)", "torch.cat([x, x])", f"x.to({draw.choice(DTYPES)})", "x.cpu().to(x)"],
            *[
                "x.add_(1)",
                "x.neg_()",
                "x.zero_()",
                "x.fill_(3)",
                "x.clamp_(-9, 9)",
                "x.sub_(like)",
            ],
            *["x.copy_(like)", "x.copy_(like.cpu())", "x.copy_(y.clone())", "x.tril_()"],
            *["x.masked_fill_(like > 0, 2)", "torch.mul(like, 2, out=x)", "x.cumsum_(0).fmod_(5)"],
            *["torch._foreach_add_([x], [like])[0]", "x.index_fill_(0, zero, 4)"],
            *[f"cast(x, {draw.choice(NPU_FORMATS)})", f"cast_(x, {draw.choice(NPU_FORMATS)})"] * 3,
            f"resize(x, {random_shape(draw)})",
            "torch.neg(like, out=x.new_empty(0))",
            "x.new_empty(0).set_(x)",
            *["x[like.cpu() > 2]", "x[like > 2]", "x.index_put_((like.cpu() > 2,), zero[0].to(x))"],
            *["x * like.cpu().amax()", "x[like.cpu().long().flatten()[:2] % len(x)]"],
            *[
                "like.long().flatten().bincount()",
                "x.flatten().repeat_interleave(like.long().flatten())",
            ],
            "torch._foreach_add_([x, x], [like, like])[0]",
        ]
    )


def resize(x, shape):
    """What a resize adds is undefined, so it is zeroed."""
    before = x.untyped_storage().nbytes() // x.itemsize
    x.resize_(shape)
    x.new_empty(0).set_(x.untyped_storage())[before:].zero_()
    return x


def cast(x, format):
    if x.device.type != "npu":
        return x.clone(memory_format=torch.contiguous_format)
    return formats.cast(x, format)


def cast_(x, format):
    return formats.cast_(x, format) if x.device.type == "npu" else x


def execute(statement, x, y, like):
    names = {"x": x, "y": y, "like": like.to(x.device), "zero": x.new_zeros(1, dtype=torch.int64)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return eval(statement, globals(), names)


def both(statement, on_cpu, on_device):
    """The two results, or None if both refuse."""
    try:
        expected = execute(statement, *on_cpu)
    except (RuntimeError, IndexError, TypeError) as error:
        with pytest.raises(
            TypeError if isinstance(error, TypeError) else (RuntimeError, IndexError)
        ):
            execute(statement, *on_device)
        return None
    return expected, execute(statement, *on_device)


def has_repeats(x):
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True))


def run_program(device, seed, length=60):
    draw, module = random.Random(seed), torch.get_device_module(device)
    values = torch.Generator().manual_seed(seed)
    streams = [module.current_stream(), module.Stream(), module.Stream()]
    pairs, log, stream = [], [f"seed {seed}"], streams[0]

    def fresh(shape, dtype):
        return torch.randint(-4, 5, shape, generator=values).to(dtype)

    def check(expected, actual):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), log
        assert actual.cpu().equal(expected), log

    for _ in range(length):
        if draw.random() < 0.2:
            previous, stream = stream, draw.choice(streams)
            stream.wait_stream(previous)
        with module.stream(stream):
            if len(pairs) < 2 or draw.random() < 0.1:
                tensor = fresh(random_shape(draw), draw.choice(DTYPES))
                pairs.append((tensor, tensor.to(device)))
                log.append(f"new {tensor.dtype} {tensor.shape}")
            i, j = draw.randrange(len(pairs)), draw.randrange(len(pairs))
            (x, device_x), (y, device_y) = pairs[i], pairs[j]
            statement = random_statement(draw, x)
            # Where a write lands several times on one element, its order is undefined.
            if x.numel() > 100_000 or (has_repeats(x) and ("_(" in statement or "=x" in statement)):
                continue
            for _ in range(draw.choice([1, 1, 4])):
                kind = draw.choice(["like", "like", "like * 0", "like.abs()"])
                like = eval(kind, {"like": fresh(x.shape, x.dtype)})
                log.append(f"{statement} with x = {i}, y = {j}, {kind}")
                if not (pair := both(statement, (x, y, like), (device_x, device_y, like))):
                    continue
                if "like" in statement or draw.random() < 0.1:
                    check(*pair)
                if pair[0] is not x:
                    pairs.append(pair)
            while len(pairs) > 8:
                pairs.pop(draw.randrange(len(pairs)))
            if draw.random() < 0.1:
                check(*draw.choice(pairs))
    with module.stream(stream):
        for pair in pairs:
            check(*pair)


@pytest.mark.devices("cpu_ref", "npu", "opaque")
@pytest.mark.parametrize("batch", range(4))
def test_random_programs_agree_with_the_cpu(device, batch):
    devicehub.use(fallback="allow")
    with checked_plans():
        for seed in range(batch * 50, batch * 50 + 50):
            run_program(device, seed)
