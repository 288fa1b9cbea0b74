"""Every collective, against the CPU. Each rank can work out what all the others hold."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import devicehub
from devicehub._core import activation

MOVED = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
ORDERED = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def data(seed, shape=(4, 5), dtype=torch.float32):
    """Small whole numbers, so that the order of a reduction cannot matter."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_complex:
        return torch.complex(data(seed, shape), data(seed + 99, shape)).to(dtype)
    if dtype == torch.bool:
        return torch.randint(0, 2, shape, generator=generator).bool()
    return torch.randint(-6, 7, shape, generator=generator).to(dtype)


def blank(me, shape=(4, 5), dtype=torch.float32):
    return torch.full(shape, 77).to(dtype).to(me.device)


def everyones(me, shape=(4, 5), dtype=torch.float32):
    return [data(rank, shape, dtype) for rank in range(me.size)]


def same(actual, expected, note=""):
    actual = [tensor.cpu() for tensor in actual] if isinstance(actual, list) else actual.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{note} {text}")


def reduce_three_ways(me, inputs, op, expected, compare=same):
    """``inputs`` have a row for each rank."""
    note = f"{op} {expected.dtype}"
    own, root = inputs[me.rank], me.size - 1
    tensor = own.to(me.device)
    dist.all_reduce(tensor, op)
    compare(tensor, expected, note)

    tensor = own.to(me.device)
    dist.reduce(tensor, root, op)
    compare(tensor, expected if me.rank == root else own, note)

    tensor, row = own.to(me.device), blank(me, (1, own.shape[1]), own.dtype)
    dist.reduce_scatter_tensor(row, tensor, op)
    compare(row[0], expected[me.rank], note)
    same(tensor, own, note)


def reduce_with(me, dtypes, ops):
    for dtype, op in itertools.product(dtypes, ops):
        inputs = everyones(me, (me.size, 7), dtype)
        reduce_three_ways(me, inputs, op, functools.reduce(FOLDS[op], inputs))


def check_reductions_that_hccl_has(me):
    reduce_with(me, [torch.int8, torch.int32, torch.int64, torch.float16, torch.float32], ORDERED)
    reduce_with(me, [torch.int16, torch.bfloat16], [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX])


def check_reductions_that_hccl_lacks(me):
    reduce_with(me, [torch.uint8, torch.bool, torch.float64], ORDERED)
    reduce_with(me, [torch.int16, torch.bfloat16], [ReduceOp.PRODUCT])
    reduce_with(me, INTEGERS, [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR])
    reduce_with(me, [torch.complex64, torch.complex128], [ReduceOp.SUM])


def check_float64_keeps_its_precision_at_any_length(me):
    for length in range(2 * me.size + 2):
        inputs = [1 + tensor * 2**-40 for tensor in everyones(me, (length,), torch.float64)]
        tensor = inputs[me.rank].to(me.device)
        dist.all_reduce(tensor)
        same(tensor, sum(inputs))


def check_averages(me):
    def close(actual, expected, note):
        torch.testing.assert_close(actual.cpu(), expected, msg=lambda text: f"{note} {text}")

    for dtype in [*FLOATS, torch.complex64]:
        inputs = [me.size * tensor for tensor in everyones(me, (me.size, 7), dtype)]
        reduce_three_ways(me, inputs, ReduceOp.AVG, sum(inputs) / me.size, close)
    inputs = everyones(me, (me.size, 7), torch.int32)
    reduce_three_ways(me, inputs, ReduceOp.AVG, sum(inputs).div(me.size, rounding_mode="trunc"))
    for large in [torch.tensor(49152, dtype=torch.float16), torch.tensor(120, dtype=torch.int8)]:
        inputs = [large.repeat(me.size, 2)] * me.size
        reduce_three_ways(me, inputs, ReduceOp.AVG, inputs[0])


def check_premultiplied_sums(me):
    inputs = everyones(me, (me.size, 7))
    for factor in [0.5, torch.tensor([0.5]).to(me.device)]:
        reduce_three_ways(me, inputs, dist._make_nccl_premul_sum(factor), sum(inputs) / 2)


def check_broadcast(me):
    for dtype, root in itertools.product([*MOVED, torch.float64], range(me.size)):
        tensor = data(me.rank, dtype=dtype).to(me.device)
        dist.broadcast(tensor, root)
        same(tensor, data(root, dtype=dtype))


def check_all_gather(me):
    for dtype in MOVED:
        inputs = everyones(me, dtype=dtype)
        listed = [blank(me, dtype=dtype) for _ in inputs]
        dist.all_gather(listed, inputs[me.rank].to(me.device))
        same(listed, inputs)
        joined = blank(me, (4 * me.size, 5), dtype)
        dist.all_gather_into_tensor(joined, inputs[me.rank].to(me.device))
        same(joined, torch.cat(inputs))


def check_all_gather_of_uneven_tensors(me):
    inputs = [data(rank, (rank + 1, 3)) for rank in range(me.size)]
    listed = [blank(me, tensor.shape) for tensor in inputs]
    dist.all_gather(listed, inputs[me.rank].to(me.device))
    same(listed, inputs)


def check_reduce_scatter_of_lists(me):
    parts = [[data(10 * rank + i) for i in range(me.size)] for rank in range(me.size)]
    output = blank(me)
    dist.reduce_scatter(output, [part.to(me.device) for part in parts[me.rank]])
    same(output, sum(own[me.rank] for own in parts))


def check_reduce_scatter_of_uneven_tensors(me):
    parts = [[data(10 * rank + i, (i, 3)) for i in range(me.size)] for rank in range(me.size)]
    output = blank(me, (me.rank, 3))
    dist.reduce_scatter(output, [part.to(me.device) for part in parts[me.rank]])
    same(output, sum(own[me.rank] for own in parts))


def check_gather_and_scatter(me):
    inputs = everyones(me)
    for root in range(me.size):
        listed = [blank(me) for _ in inputs] if me.rank == root else None
        dist.gather(inputs[me.rank].to(me.device), listed, root)
        if listed:
            same(listed, inputs)
        output = blank(me)
        dist.scatter(output, listed, root)
        same(output, inputs[me.rank])


def check_all_to_all(me):
    inputs = everyones(me, (me.size, 5))
    output = blank(me, (me.size, 5))
    dist.all_to_all_single(output, inputs[me.rank].to(me.device))
    same(output, torch.stack([tensor[me.rank] for tensor in inputs]))

    def message(sender, receiver):
        return data(10 * sender + receiver, (1 + sender + 2 * receiver, 2), torch.int64)

    sent = [message(me.rank, rank).to(me.device) for rank in range(me.size)]
    expected = [message(rank, me.rank) for rank in range(me.size)]
    listed = [blank(me, tensor.shape, torch.int64) for tensor in expected]
    dist.all_to_all(listed, sent)
    same(listed, expected)
    joined = blank(me, torch.cat(expected).shape, torch.int64)
    dist.all_to_all_single(joined, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    same(joined, torch.cat(expected))


def check_send_and_recv(me):
    """Before any other rank joins in: the last one is already waiting at the barrier."""
    for sender, receiver in [(0, 1), (1, 0)]:
        for dtype in MOVED:
            if me.rank == sender:
                dist.send(data(sender, dtype=dtype).to(me.device), receiver)
            elif me.rank == receiver:
                tensor = blank(me, dtype=dtype)
                assert dist.recv(tensor, sender) == sender
                same(tensor, data(sender, dtype=dtype))
    dist.barrier()


def check_a_batch_passes_tensors_round_a_ring(me):
    left, right = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    own, arrived = data(me.rank).to(me.device), blank(me)
    batch = [dist.P2POp(dist.isend, own, right), dist.P2POp(dist.irecv, arrived, left)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(arrived, data(left))


def check_two_ranks_may_both_send_first(me):
    if me.rank in (0, me.size - 1):
        peer = me.size - 1 - me.rank
        arrived = blank(me, (5, 4)).T
        for work in [dist.isend(data(me.rank).to(me.device), peer), dist.irecv(arrived, peer)]:
            work.wait()
        same(arrived, data(peer))


def check_objects(me):
    gathered = [None] * me.size
    dist.all_gather_object(gathered, {"rank": "x" * me.rank})
    assert gathered == [{"rank": "x" * rank} for rank in range(me.size)]
    shared = [me.rank, str(me.rank)]
    dist.broadcast_object_list(shared, 1)
    assert shared == [1, "1"]


def check_subgroups(me):
    members = [0, me.size - 1]
    ends, alone = dist.new_group(members), dist.new_group([1])
    tensor = data(me.rank).to(me.device)
    dist.all_reduce(tensor, group=ends if me.rank in members else alone)
    same(tensor, sum(map(data, members)) if me.rank in members else data(1))
    if me.rank in members:
        tensor = data(me.rank).to(me.device)
        dist.broadcast(tensor, me.size - 1, group=ends)
        same(tensor, data(me.size - 1))


def check_a_barrier_waits_for_every_rank(me):
    store = dist.distributed_c10d._get_default_store()
    unused = dist.new_group()
    for stage, group in enumerate([unused, None]):
        store.add(f"stage {stage}", 1)
        dist.barrier(group)
        assert store.add(f"stage {stage}", 0) == me.size
    store.add("last stage", 1)
    dist.barrier(async_op=True).wait()
    assert store.add("last stage", 0) == me.size


def check_a_collective_proceeds_while_a_rank_does_something_else(me):
    store = dist.distributed_c10d._get_default_store()
    tensor = data(me.rank).to(me.device)
    work = dist.all_reduce(tensor, async_op=True)
    if me.rank == 0:
        store.wait(["rank 1 has the sum"])
    work.wait()
    same(tensor, sum(everyones(me)))
    if me.rank == 1:
        store.set("rank 1 has the sum", "yes")


def check_coalesced_forms(me):
    shapes = [(2, 3), (1, 4)]
    inputs = [everyones(me, shape) for shape in shapes]
    own = [tensors[me.rank].to(me.device) for tensors in inputs]
    joined = [blank(me, (me.size * rows, columns)) for rows, columns in shapes]
    with dist._coalescing_manager():
        for output, tensor in zip(joined, own, strict=True):
            dist.all_gather_into_tensor(output, tensor)
    same(joined, [torch.cat(tensors) for tensors in inputs])

    with dist._coalescing_manager(async_ops=True) as block:
        for output, tensor in zip(own, joined, strict=True):
            dist.reduce_scatter_tensor(output, tensor)
    block.wait()
    same(own, [me.size * tensors[me.rank] for tensors in inputs])

    with dist._coalescing_manager():
        for tensor in own:
            dist.all_reduce(tensor)
    same(own, [me.size * sum(tensors) for tensors in inputs])


def check_coalesced_lists_and_mixed_blocks(me):
    own = [data(me.rank).to(me.device), data(me.rank, (3,)).to(me.device)]
    by_rank = [[blank(me), blank(me, (3,))] for _ in range(me.size)]
    dist.group.WORLD.allgather_coalesced(by_rank, own).wait()
    for rank, tensors in enumerate(by_rank):
        same(tensors, [data(rank), data(rank, (3,))])

    with dist._coalescing_manager(device=me.device, async_ops=True) as block:
        dist.broadcast(own[0], 1, async_op=True)
        dist.all_reduce(own[1])
    block.wait()
    same(own, [data(1), sum(everyones(me, (3,)))])


def check_functional_collectives(me):
    functional = torch.ops._c10d_functional
    group, inputs = dist.group.WORLD.group_name, everyones(me, (me.size, 5))
    own, total, ones = inputs[me.rank].to(me.device), sum(inputs), [1] * me.size
    for started, expected in [
        (functional.all_reduce(own, "sum", group), total),
        (functional.all_reduce_coalesced([own, own], "max", group)[1], torch.stack(inputs).amax(0)),
        (functional.all_gather_into_tensor(own, me.size, group), torch.cat(inputs)),
        (functional.reduce_scatter_tensor(own, "sum", me.size, group), total[me.rank, None]),
        (functional.all_to_all_single(own, ones, ones, group), torch.stack(inputs)[:, me.rank]),
        (functional.broadcast(own, 1, group), inputs[1]),
    ]:
        same(functional.wait_tensor(started), expected)


def check_strided_tensors(me):
    """Each rank has other strides, and what lies between the elements must stay."""

    def spread(values):
        around = blank(me, (len(values) + 1, 2 * values.shape[1]))
        views = [around[1:, ::2], values.T.contiguous().to(me.device).T, values.to(me.device)]
        return views[me.rank % 3].copy_(values), around

    inputs = everyones(me, (me.size, 5))
    tensor, around = spread(inputs[me.rank])
    dist.all_reduce(tensor)
    same(tensor, sum(inputs))
    same(around[:, 1::2], torch.full((me.size + 1, 5), 77.0))

    tensor, _ = spread(inputs[me.rank])
    joined, _ = spread(torch.zeros(me.size**2, 5))
    dist.all_gather_into_tensor(joined, tensor)
    same(joined, torch.cat(inputs))
    dist.reduce_scatter_tensor(tensor, joined)
    same(tensor, me.size * inputs[me.rank])
    dist.broadcast(tensor, 1)
    same(tensor, me.size * inputs[1])

    expanded = torch.tensor(float(me.rank)).to(me.device).expand(me.size, 5)
    dist.all_to_all_single(tensor, expanded)
    same(tensor, torch.arange(float(me.size))[:, None].expand(-1, 5))


def check_packed_tensors(me):
    fractal_nz = activation.active().formats["FRACTAL_NZ"]
    inputs = everyones(me, (17, 33), torch.float16)
    tensor = inputs[me.rank].to(me.device)
    if me.rank != 1:
        tensor = devicehub.formats.cast(tensor, fractal_nz)
    dist.all_reduce(tensor)
    dist.broadcast(tensor[3], 0)
    same(tensor, sum(inputs))
    assert me.rank == 1 or devicehub.formats.packing(tensor).format == fractal_nz


def check_outputs_that_hold_their_inputs(me):
    for dtype in [torch.float32, torch.float64]:
        inputs = everyones(me, (me.size, 5), dtype)
        tensor = inputs[me.rank].to(me.device)
        dist.reduce_scatter_tensor(tensor[me.rank, None], tensor)
        dist.all_gather_into_tensor(tensor, tensor[me.rank, None])
        same(tensor, sum(inputs))
        dist.all_to_all_single(tensor, tensor)
        same(tensor, sum(inputs)[me.rank].expand(me.size, 5))


def check_scalars_empty_tensors_and_parameters(me):
    scalar = torch.tensor(me.rank + 1.0).to(me.device)
    dist.all_reduce(scalar)
    assert scalar.item() == sum(range(me.size + 1))

    empty = blank(me, (0, 3))
    dist.broadcast(empty, 0)
    dist.all_gather([empty] * me.size, empty)
    # Only ranks 0 and 1 have anything for each other.
    sent, received = [0] * me.size, [0] * me.size
    sent[1], received[0] = 2 * (me.rank == 0), 2 * (me.rank == 1)
    arrived = blank(me, (sum(received), 3))
    dist.all_to_all_single(arrived, data(5, (sum(sent), 3)).to(me.device), received, sent)
    same(arrived, data(5, (sum(received), 3)))

    parameter = data(me.rank, dtype=torch.float64).to(me.device).requires_grad_()
    with torch.inference_mode():
        inferred = data(me.rank, dtype=torch.float64).to(me.device)
    for tensor in [parameter, inferred]:
        dist.all_reduce(tensor)
        same(tensor.detach(), sum(everyones(me, dtype=torch.float64)))


def check_order_against_the_callers_streams(me):
    """The emulator runs nothing that is not waited for, so a missing wait gives a stale value."""
    module = torch.get_device_module(me.device.type)
    producer, consumer = module.Stream(), module.Stream()
    with module.stream(producer):
        tensor = data(me.rank).to(me.device) * 2
        work = dist.all_reduce(tensor, async_op=True)
    with module.stream(consumer):
        work.wait()
        same(tensor + 1, 2 * sum(everyones(me)) + 1)
    assert work.is_completed()


def check_futures(me):
    tensor = data(me.rank).to(me.device)
    future = dist.all_reduce(tensor, async_op=True).get_future()

    def again(done):
        doubled = done.value()[0] * 2
        return dist.all_reduce(doubled, async_op=True).get_future().wait()[0]

    same(future.then(again).wait(), 2 * me.size * sum(everyones(me)))


def check_memory_outlives_work_that_nobody_waits_for(me):
    joined = blank(me, (me.size * 4, 5))
    dist.all_gather_into_tensor(joined, data(me.rank).to(me.device), async_op=True)
    # These would take the freed input's place.
    same([blank(me) for _ in range(8)], [torch.full((4, 5), 77.0)] * 8)
    dist.barrier()
    same(joined, torch.cat(everyones(me)))


def check_bad_calls_are_refused_and_the_group_survives(me):
    tensor, everyone = blank(me), range(me.size)
    elsewhere = torch.ones(2, device=torch.device(me.device.type, 1 - min(me.device.index, 1)))
    freed = blank(me)
    freed.untyped_storage().resize_(0)
    for message, call in [
        ("need integers", lambda: dist.all_reduce(tensor, ReduceOp.BOR)),
        ("cannot be averaged", lambda: dist.all_reduce(tensor.bool(), ReduceOp.AVG)),
        ("elements", lambda: dist.all_gather_into_tensor(blank(me, (7,)), tensor)),
        ("one dtype", lambda: dist.reduce_scatter_tensor(tensor.half(), tensor)),
        ("for each of", lambda: dist.all_gather([tensor], tensor)),
        ("on cpu", lambda: dist.all_gather([tensor.cpu() for _ in everyone], tensor)),
        ("do not share", lambda: dist.all_to_all_single(tensor, tensor, [4] * me.size)),
        ("not in a group", lambda: dist.broadcast(tensor, me.size)),
        ("only in a batch", lambda: dist.isend(tensor, me.rank)),
        ("recvAnysource", lambda: dist.recv(tensor)),
        ("set_device", lambda: dist.all_reduce(elsewhere)),
        ("storage", lambda: dist.all_reduce(freed)),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
    dist.all_reduce(tensor)
    same(tensor, torch.full((4, 5), 77.0 * me.size))


def check_the_default_backend(me):
    expected = "hccl" if me.device.type == "npu" else "staged"
    assert dist.get_default_backend_for_device(me.device) == expected
    in_use = dist.group.WORLD._get_backend(me.device).name()
    assert in_use == ("staged" if "staged" in me.backend else expected)


def check_destroying_and_starting_again(me):
    tensor = data(me.rank).to(me.device)
    dist.all_reduce(tensor, async_op=True)
    dist.destroy_process_group()
    same(tensor, sum(everyones(me)))

    dist.set_debug_level(dist.DebugLevel.DETAIL)
    store = dist.FileStore(str(me.folder / "second store"), me.size)
    dist.init_process_group(store=store, rank=me.rank, world_size=me.size, device_id=me.device)
    dist.all_reduce(tensor)
    same(tensor, me.size * sum(everyones(me)))
    dist.destroy_process_group()
