"""Random programs of views, writes and copies, which a device must run just as the CPU does."""

import io
import random

import torch

DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.complex64]


def random_view(rng, nbytes, dtype, shape, overlapping):
    """The arguments of ``as_strided``, or None if they do not fit."""
    strides, step = [0] * len(shape), rng.choice([1, 1, 1, 2, 3])
    for dim in rng.sample(range(len(shape)), len(shape)):
        strides[dim] = rng.randrange(4) if overlapping else step
        step = step * shape[dim] + rng.choice([0, 0, 1, step])
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    room = nbytes // dtype.itemsize - span
    return (shape, strides, rng.choice([0, room, rng.randint(0, room)])) if room >= 0 else None


def tensor_on(storage, dtype, shape, strides, offset=0):
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def as_bytes(storage):
    return tensor_on(storage, torch.uint8, [storage.nbytes()], [1])


def reloaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def random_step(rng, sizes):
    """A function of the storages, which may change them or return a tensor."""
    i, j = rng.sample(range(len(sizes)), 2)
    dtype = rng.choice([DTYPES[i], DTYPES[j], rng.choice(DTYPES)])
    shape = [rng.randint(1, 4) for _ in range(rng.randrange(4))]
    if rng.random() < 0.2:
        shape = [sizes[i] // dtype.itemsize]
    to = random_view(rng, sizes[i], dtype, shape, False)
    source = random_view(rng, sizes[j], dtype, shape, rng.random() < 0.3)
    if not to or not source:
        return random_step(rng, sizes)
    values = torch.randint(100, shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    number = rng.randrange(100)

    def destination(storages):
        return tensor_on(storages[i], dtype, *to)

    def operand(storages):
        return tensor_on(storages[j], dtype, *source).to(storages[i].device)

    def clone(storages):
        storages[i] = storages[j].clone()

    def clone_lazily(storages):
        storages[i] = torch._lazy_clone(as_bytes(storages[j])).untyped_storage()

    def resize(storages):
        storages[i] = storages[i].clone()
        as_bytes(storages[i].resize_(sizes[i] + number + 1))[sizes[i] :].fill_(number)

    def reload(storages):
        storages[i] = reloaded(as_bytes(storages[i])).untyped_storage()

    def move(storages):
        card = torch.device(storages[i].device.type, number % 2)
        storages[i] = as_bytes(storages[i]).to(card).untyped_storage()

    steps = [
        lambda s: destination(s).copy_(values),
        lambda s: destination(s).copy_(operand(s)),
        lambda s: destination(s).fill_(number),
        lambda s: operand(s).cpu(),
        lambda s: operand(s).contiguous(),
    ]
    if not (dtype.is_floating_point or dtype.is_complex):  # random bits may be NaN
        steps += [lambda s: destination(s).add_(operand(s)), lambda s: destination(s).mul_(number)]
    return rng.choice(steps * 3 + [clone, clone_lazily, resize, reload, move])


def check(device, seed, length, scale=1):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    start = [torch.randint(256, (size * scale,), dtype=torch.uint8) for size in (96, 96, 250, 512)]
    sides = [[x.to(where, copy=True).untyped_storage() for x in start] for where in (device, "cpu")]
    for position in range(length):
        step = random_step(rng, [storage.nbytes() for storage in sides[1]])
        results = [step(storages) for storages in sides]
        pairs = [[as_bytes(each) for each in pair] for pair in zip(*sides, strict=True)]
        if results[1] is not None:
            flat = [torch.empty(x.shape, dtype=x.dtype).copy_(x).view(-1) for x in results]
            pairs.append([x.view(torch.uint8) for x in flat])
        for found, due in pairs:
            assert torch.equal(found.cpu(), due), f"seed {seed}, step {position}"
