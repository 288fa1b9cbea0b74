"""Plugins that are already built rely on every number here. plugin.h says what may change."""

import re
import subprocess

import pytest
from authoring.headers import constants, structs
from authoring.resized import UNKNOWN_BYTES
from processes import ROOT, declare_plugins, environment, run_code

import devicehub

#: Each struct's size, then its members at their offsets, on 64-bit Linux.
LAYOUT = """
dh_table=32 size=0 abi_version=8 context=16 message=24
dh_card_info=144 size=0 name=8 total_memory=136
dh_card_properties=544 size=0 uuid=8 count=24 names=32 values=288
dh_device_api=224 table=0 count=32 describe=40 start=48 shutdown=56 stream_create=64
    stream_synchronize=72 stream_query=80 stream_wait=88 event_create=96 event_destroy=104
    event_record=112 event_synchronize=120 event_query=128 event_elapsed=136 capture_begin=144
    capture_end=152 graph_launch=160 graph_destroy=168 properties=176 priority_range=184
    stream_create_with_priority=192 event_create_shared=200 event_open_shared=208 stream_exposed=216
dh_allocator_api=120 table=0 host_addressable=32 padding=36 allocate=40 free=48 copy=56
    copy_between_cards=64 allocate_pinned=72 free_pinned=80 free_memory=88 share=96 open_shared=104
    close_shared=112
dh_packing=288 format=0 dtype=4 rank=8 sizes=16 storage_rank=144 storage_sizes=152 plain=280
dh_tensor=64 dtype=0 item_size=4 rank=8 slot=12 storage=16 sizes=24 strides=32 offset=40 packing=48
    storage_size=56
dh_value=24 kind=0 length=4 tensor=8 integer=8 real=8 complex_parts=8 string=8 items=8
dh_call=72 size=0 op=8 card=16 argument_count=20 arguments=24 output_count=32 outputs=40
    slot_count=48 reused=52 captured=56 modes=64
dh_launch=72 size=0 card=8 stream=16 addresses=24 scratch=32 random=40 output=48 result=56
    random_in_graph=64
dh_kernel=64 size=0 op=8 arguments=16 flags=24 data=32 prepare=40 run=48 release=56
dh_kernel_api=48 table=0 count=32 kernels=40
dh_storage_api=40 table=0 lay_out=32
dh_membership=56 size=0 card=8 rank=12 rank_count=16 invitation=24 timeout_milliseconds=32 pair=40
    settings=48
dh_reduction=48 size=0 from=8 to=16 count=24 dtype=32 op=36 root=40
dh_transfer=24 address=0 bytes=8 peer=16 sends=20
dh_collectives_api=136 table=0 invitation_bytes=32 invite=40 join=48 leave=56 check=64 broadcast=72
    all_gather=80 exchange=88 all_reduce=96 reduce=104 reduce_scatter=112 all_to_all=120 name=128
"""
CONSTANTS = """
DH_ABI_MAJOR=1 DH_ABI_MINOR=3 DH_ABI_VERSION=0x30001 DH_MAX_PROPERTIES=32 DH_KEY_BYTES=128
DH_OK=0 DH_DECLINED=1 DH_NOT_READY=2 DH_OUT_OF_MEMORY=3 DH_FAILED=4 DH_TO_DEVICE=0
DH_TO_HOST=1 DH_ON_DEVICE=2 DH_UINT8=0 DH_INT8=1 DH_INT16=2 DH_INT32=3 DH_INT64=4 DH_FLOAT16=5
DH_FLOAT32=6 DH_FLOAT64=7 DH_COMPLEX32=8 DH_COMPLEX64=9 DH_COMPLEX128=10 DH_BOOL=11 DH_BFLOAT16=15
DH_UINT16=27 DH_UINT32=28 DH_UINT64=29 DH_DTYPE_LIMIT=255 DH_MAX_PACKED_RANK=16 DH_NONE=0
DH_TENSOR=1 DH_BOOLEAN=2 DH_INTEGER=3 DH_REAL=4 DH_COMPLEX=5 DH_STRING=6 DH_LIST=7
DH_TAKES_STRIDES=1 DH_TAKES_BROADCAST=2 DH_TAKES_HOST_SCALARS=4 DH_TAKES_FORMATS=8
DH_TAKES_IN_PLACE=16 DH_MAKES_OUTPUTS=32 DH_SUM=0 DH_PRODUCT=1 DH_MIN=2 DH_MAX=3
DH_DETERMINISTIC=1
"""


def pinned_structs():
    for entry in re.split(r"\n(?=dh_)", LAYOUT.strip()):
        (struct, size), *members = (word.split("=") for word in entry.split())
        yield struct, size, dict(members)


def pinned_constants():
    return dict(word.split("=") for word in CONSTANTS.split())


def offset_of(struct, member):
    return next(int(members[member]) for name, _, members in pinned_structs() if name == struct)


def test_everything_in_the_headers_is_pinned():
    assert {struct: list(members) for struct, _, members in pinned_structs()} == {
        struct: list(members) for struct, members in structs().items()
    }
    assert set(pinned_constants()) == set(constants())


@pytest.mark.parametrize("compiler", ["cc -xc -std=c11", "c++ -xc++ -std=c++11"])
def test_the_layout_is_unchanged(compiler):
    facts = [f"{name} == {value}" for name, value in pinned_constants().items()]
    for struct, size, members in pinned_structs():
        facts.append(f"sizeof({struct}) == {size}")
        facts += [f"offsetof({struct}, {member}) == {at}" for member, at in members.items()]
    lines = ["#include <assert.h>", "#include <devicehub/collectives.h>"]
    lines += [f'static_assert({fact}, "{fact}");' for fact in facts]
    strict = ["-fsyntax-only", "-pedantic-errors", "-I", devicehub.get_include(), "-"]
    subprocess.run([*compiler.split(), *strict], input="\n".join(lines), text=True, check=True)


@pytest.fixture(scope="module")
def run_with_plugin(released, tmp_path_factory):
    """Runs code beside the release's C scaffold, built against the release's header."""
    folder = tmp_path_factory.mktemp("abi")
    sources = (released / "stored/old_c/csrc").glob("*.c")
    command = ["cc", "-shared", "-fPIC", "-I", released / "devicehub/include", *sources]
    subprocess.run([*command, "-o", folder / "plugin.so"], check=True)
    declare_plugins(folder, resized="authoring.resized")
    start = "import pytest, torch, devicehub; from authoring import resized\n"
    env = environment(folder, ROOT / "tests")
    return lambda *parts: run_code(start + "\n".join(parts), env=env, cwd=folder)


#: A second length releases the first plan, which calls dh_kernel.release if there is one.
WORKS = """
device = devicehub.use("resized", fallback="error")
for length in (2, 3):
    x = torch.arange(-1.0, length - 1).to(device)
    assert (x + x).relu().tolist() == [0, 0, 2][:length]
assert torch.resized.mem_get_info()[1] == 4 << 30
"""
#: Each struct's first optional member.
OPTIONAL = {
    "dh_device_api": "start",
    "dh_allocator_api": "copy_between_cards",
    "dh_kernel": "release",
}
SHORTEST = {struct: offset_of(struct, member) for struct, member in OPTIONAL.items()}
LONGER = {struct: int(size) + UNKNOWN_BYTES for struct, size, _ in pinned_structs()}


@pytest.mark.parametrize("sizes", [{}, SHORTEST, LONGER], ids=["released", "shorter", "longer"])
def test_a_plugin_of_another_time_works(run_with_plugin, sizes):
    run_with_plugin(f"resized.sizes = {sizes}", WORKS)


def test_a_struct_or_version_that_cannot_work_is_refused(run_with_plugin):
    least = SHORTEST | {"dh_kernel_api": 48}
    refusals = [
        *(
            ({name: size - 8}, 1, f"size is {size - 8}.*take {size}")
            for name, size in least.items()
        ),
        ({"dh_kernel": 60}, 1, "size is 60"),
        ({"dh_device_api": 8}, 1, "size is 8"),
        ({}, 1 | 999 << 16, r"ABI version 1\.999, and this .* 1\.3; upgrade devicehub"),
        ({}, 0, r"ABI version 0\.0, and this .* 1\.3; rebuild"),
    ]
    code = f"""
for resized.sizes, resized.version, cause in {refusals}:
    with pytest.raises(devicehub.ActivationError, match=cause):
        devicehub.use("resized")

import ctypes, datetime, devicehub._bridge
options = devicehub._bridge.ProcessGroup.Options("any", datetime.timedelta(1))
group = torch.distributed.HashStore(), 0, 1, options
for size, version, cause in [(88, 1, "take 96"), (96, 1, "must fill in"), (96, 2, "version 2.0")]:
    table = (ctypes.c_size_t * 12)(size, version)
    with pytest.raises(RuntimeError, match="devicehub_collectives.*" + cause):
        devicehub._bridge.library_process_group(ctypes.addressof(table), *group)

resized.sizes, resized.version = dict(), 1 | 1 << 16
"""
    run_with_plugin(code, WORKS)
