"""The plugin's declarations against HCCL's header, and what the emulator's HCCL refuses."""

import ctypes
import os
import re
import sys
from datetime import timedelta

import processes
import pytest
import torch
import torch.distributed as dist
from distributed import ranks
from npu.test_prototypes import compile_errors
from witness import evidence

PARAMETER, NULL, NOT_SUPPORTED = 1, 2, 5
INT16, FP32, UINT8, FP64, BFP16, INT128 = 1, 4, 7, 10, 11, 12
SUM, PROD = 0, 1

CONFIG_MEMBERS = {
    "buffer_megabytes": "hcclBufferSize",
    "deterministic": "hcclDeterministic",
    "user_id": "hcclUdi",
    "expansion_mode": "hcclOpExpansionMode",
    "world_rank": "hcclWorldRankID",
    "job": "hcclJobID",
    "algorithm": "hcclAlgo",
    "retry": "hcclRetryEnable",
    "retry_parameters": "hcclRetryParams",
    "buffer_name": "hcclBufferName",
    "traffic_class": "hcclRdmaTrafficClass",
    "service_level": "hcclRdmaServiceLevel",
    "timeout_seconds": "hcclExecTimeOut",
    "quality_of_service": "hcclQos",
    "symmetric_gigabytes": "hcclSymWinMaxMemSizePerRank",
}
TRANSFER_MEMBERS = {"address": "buf", "count": "count", "type": "dataType", "peer": "remoteRank"}
PREFIXES = {"DataType": "DATA_TYPE_", "ReduceOp": "REDUCE_"}


@evidence.needs_wheel
def test_prototypes_constants_and_layouts_match_hccls_header():
    header = (processes.ROOT / "plugins/npu/csrc/collectives/hccl.h").read_text()
    functions = re.findall(r'\(\*(\w+)\)\([^;]*?"\1"\);', header)
    assert len(functions) == header.count("(*") > 10
    checks = [f"Against<decltype(Functions::{name})>::same({name})" for name in functions]
    for enum, body in re.findall(r"enum class (\w+) : int32_t {(.*?)}", header, re.S):
        for name in re.findall(r"k(\w+) =", body):
            checks.append(f"int({enum}::k{name}) == HCCL_{PREFIXES.get(enum, '')}{name.upper()}")
    for ours, theirs, members in [
        ("Config", "HcclCommConfig", CONFIG_MEMBERS),
        ("Transfer", "HcclSendRecvItem", TRANSFER_MEMBERS),
    ]:
        checks += [f"offsetof({ours}, {a}) == offsetof({theirs}, {b})" for a, b in members.items()]
    checks.append("Config().magic == HCCL_COMM_CONFIG_MAGIC_WORD")
    checks.append("Config().version == HCCL_COMM_CONFIG_VERSION")
    preamble = """
        #include <third_party/hccl/inc/hccl/hccl.h>
        #include "collectives/hccl.h"
        using namespace npu::hccl;
    """
    assert not compile_errors(checks, preamble)


def check_what_an_a2_refuses(me):
    hccl, runtime = ctypes.CDLL("libhccl.so"), ctypes.CDLL("libascendcl.so")
    tensor = torch.ones(8).to(me.device)
    info = ctypes.create_string_buffer(4108)
    comm, stream = ctypes.c_void_p(), ctypes.c_void_p()
    assert hccl.HcclCommInitRootInfo(1, info, 0, ctypes.byref(comm)) == PARAMETER
    assert hccl.HcclGetRootInfo(info) == 0
    assert hccl.HcclCommInitRootInfo(1, info, 0, ctypes.byref(comm)) == 0
    assert runtime.aclrtCreateStream(ctypes.byref(stream)) == 0

    def all_reduce(address=None, count=2, dtype=FP32, op=SUM, stream=stream):
        buffer = ctypes.c_void_p(tensor.data_ptr() if address is None else address)
        return hccl.HcclAllReduce(buffer, buffer, ctypes.c_uint64(count), dtype, op, comm, stream)

    for dtype, op in [(UINT8, SUM), (FP64, SUM), (INT128, SUM), (INT16, PROD), (BFP16, PROD)]:
        assert all_reduce(dtype=dtype, op=op) == NOT_SUPPORTED
    on_host = torch.ones(8)
    assert all_reduce(op=4) == PARAMETER
    assert all_reduce(on_host.data_ptr()) == PARAMETER
    assert all_reduce(tensor.data_ptr() + 2) == PARAMETER
    assert all_reduce(count=2**40) == PARAMETER
    assert all_reduce(0) == all_reduce(stream=None) == NULL
    assert all_reduce() == runtime.aclrtSynchronizeStream(stream) == 0
    assert hccl.HcclCommDestroy(comm) == 0
    assert all_reduce() == PARAMETER
    runtime.aclGetRecentErrMsg()


def fails_in_a_new_group(call, message, **options):
    group = dist.new_group(timeout=timedelta(seconds=20), **options)
    with pytest.raises(RuntimeError, match=message):
        call(group)
        torch.accelerator.current_stream().synchronize()
    dist.destroy_process_group(group)


def check_ranks_that_disagree(me):
    tensor = torch.ones(2 + me.rank).to(me.device)
    fails_in_a_new_group(lambda group: dist.all_reduce(tensor, group=group), "this rank expects")


def check_a_tensor_that_is_used_too_early(me):
    tensor = torch.ones(2).to(me.device)
    work = dist.all_reduce(tensor, async_op=True)
    for use, side in [(tensor.neg, "aclnnNeg .* reads"), (tensor.zero_, "aclnn.* writes")]:
        with pytest.raises(RuntimeError, match=f"race: {side} .* HcclAllReduce"):
            use()
    work.wait()
    assert tensor.tolist() == [2, 2]


def check_two_ranks_on_one_card(me):
    tensor = torch.ones(2).to("npu:0")
    fails_in_a_new_group(lambda group: dist.all_reduce(tensor, group=group), "both use card 0")


def hccl_options(**config):
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    options = ProcessGroupHCCL.Options()
    options.hccl_config = config
    return options


def check_group_options_reach_hccl(me):
    tensor = torch.ones(2).to(me.device)

    def reduce(group):
        dist.all_reduce(tensor, group=group)

    fails_in_a_new_group(reduce, "buffer size is 0", pg_options=hccl_options(hccl_buffer_size=0))
    fails_in_a_new_group(reduce, "is negative", pg_options=hccl_options(hccl_exec_timeout=-5))
    for wrong in [{"hccl_buffer_size": "9"}, {"hccl_buffer_size": -1}, {"hccl_algo": 1}]:
        with pytest.raises(TypeError, match=f"{next(iter(wrong))} must be"):
            hccl_options(**wrong)
    with pytest.warns(match="no key 'buffer'"):
        hccl_options(buffer=1)

    dist.group.WORLD.bound_device_id = me.device
    config = {"hccl_buffer_size": 0, "group_name": "experts"}
    parent = dist.split_group(split_ranks=[[0, 1]], pg_options=hccl_options(**config))
    child = dist.split_group(parent, [[0, 1]])
    dist.group.WORLD.bound_device_id = None
    assert child._get_backend(me.device).options.hccl_config == config
    with pytest.raises(RuntimeError, match="buffer size is 0"):
        reduce(child)


def check_the_names_of_communicators(me):
    backends = [dist.new_group()._get_backend(me.device) for _ in range(2)]
    assert backends[0].get_hccl_comm_name(me.rank, init_comm=False) == ""
    names, everyones = [each.get_hccl_comm_name(me.rank) for each in backends], [None, None]
    assert all(names) and names[0] != names[1]
    assert backends[0].get_hccl_comm_name(me.rank, init_comm=False) == names[0]
    dist.all_gather_object(everyones, names)
    assert everyones == [names, names]


def check_products_that_are_summed_over_ranks(me):
    import torch_npu

    group, generator = dist.new_group(), torch.manual_seed(0)
    name = group._get_backend(me.device).get_hccl_comm_name(me.rank)
    x, weight = (torch.randint(-9, 9, (2, size, 16), generator=generator) for size in (4, 16))
    by_row, by_column = torch.tensor([[1], [2], [4], [0.5]]), torch.full([1, 16], 0.5)
    total, rows = (x @ weight).sum(0).half(), slice(2 * me.rank, 2 * me.rank + 2)
    mine = [each[me.rank].half().to(me.device) for each in (x, weight)]

    summed = torch_npu.npu_mm_all_reduce_base(mine[0][None], mine[1], name, bias=mine[1][0])
    assert summed.cpu().equal(total[None] + weight[:, 0].sum(0))
    assert torch_npu.npu_mm_reduce_scatter_base(*mine, name, 2).cpu().equal(total[rows])
    scaled = torch_npu.npu_mm_reduce_scatter_base(
        *(mine[0].char(), mine[1].char(), name, 2),
        x1_scale=by_row.to(me.device),
        x2_scale=by_column.to(me.device),
        output_dtype=torch.float16,
    )
    assert scaled.cpu().equal((total * by_row * by_column)[rows])
    with pytest.raises(RuntimeError, match="no process group"):
        torch_npu.npu_mm_all_reduce_base(*mine, "")
    with pytest.raises(RuntimeError, match="group has 2 ranks"):
        torch_npu.npu_mm_reduce_scatter_base(*mine, name, 4)
    with pytest.raises(NotImplementedError, match="no gradient"):
        torch_npu.npu_mm_all_reduce_base(mine[0].requires_grad_(), mine[1], name).sum().backward()


def check_groups_that_are_made_directly(me):
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    store, tensor = dist.FileStore(str(me.folder / "direct")), torch.ones(2).to(me.device)
    for name in "ab":
        options = hccl_options(hccl_buffer_size=8)
        group = ProcessGroupHCCL(dist.PrefixStore(name, store), me.rank, me.size, options)
        assert isinstance(group, ProcessGroupHCCL)
        group.allreduce([tensor]).wait()
    assert tensor.tolist() == [4, 4]


def check_choosing_the_interface(me):
    tensor = torch.ones(2).to(me.device)
    os.environ["HCCL_SOCKET_IFNAME"] = "=lo"
    dist.all_reduce(tensor, group=dist.new_group())
    assert tensor.tolist() == [2, 2]
    os.environ["HCCL_SOCKET_IFNAME"] = "=l"
    assert ctypes.CDLL("libhccl.so").HcclGetRootInfo(ctypes.create_string_buffer(4108)) != 0
    recent = ctypes.CDLL("libascendcl.so").aclGetRecentErrMsg
    recent.restype = ctypes.c_char_p
    assert b"matches no interface" in recent()
    del os.environ["HCCL_SOCKET_IFNAME"]


CHECKS = ranks.checks_of(sys.modules[__name__])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return ranks.Launch("distributed.test_hccl", CHECKS, tmp_path_factory, "npu", size=2)


@pytest.mark.parametrize("check", CHECKS)
def test_the_emulator_is_strict(launch, check):
    launch.assert_passed(check)
