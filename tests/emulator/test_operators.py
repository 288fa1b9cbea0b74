"""Operators refuse what an A2 refuses, and differ from torch where a card does."""

from ctypes import byref, c_uint64, c_void_p

import numpy as np
import pytest
import torch
from emulator import client
from emulator.client import CannError, Plan, Tensor, call, in_fresh_process, launch, library
from processes import json_lines

REFUSED = {
    "dtype": (lambda: ("aclnnRelu", Tensor([2], "float64"), Tensor([2], "float64")), "DOUBLE"),
    "rank": (lambda: ("aclnnInplaceZero", Tensor([1] * 9)), "0 to 8 dimensions"),
    "null": (lambda: ("aclnnNeg", Tensor([2]), None), "^161001"),
    "output shape": (
        lambda: ("aclnnAdd", Tensor([2, 1]), Tensor([3]), 1, Tensor([6])),
        r"\[2, 3\]",
    ),
    "output dtype": (
        lambda: ("aclnnInplaceMul", Tensor([2], "int32"), Tensor([2])),
        "can't be cast",
    ),
    "reduced shape": (lambda: ("aclnnAmax", Tensor([2, 3]), [1], True, Tensor([2])), r"\[2, 1\]"),
    "product": (lambda: ("aclnnMm", Tensor([2, 3]), Tensor([2, 3]), Tensor([2, 3]), 0), "multiply"),
    "private format": (
        lambda: (
            "aclnnInplaceZero",
            Tensor([2, 2], format=client.FRACTAL_NZ, storage=[1, 1, 16, 16]),
        ),
        "FRACTAL_NZ",
    ),
    "unnamed format": (
        lambda: (
            *("aclnnConvolution", Tensor([1] * 4), Tensor([1] * 4), None),
            *([1, 1], [0, 0], [1, 1], False, [0, 0], 1, Tensor([1] * 4), 0),
        ),
        "NCHW",
    ),
    "alignment": (
        lambda: ("aclnnInplaceZero", Tensor([1], address=c_void_p(Tensor([4]).address.value + 4))),
        "multiple of 32",
    ),
    "host memory": (
        lambda: ("aclnnInplaceZero", Tensor([1], address=c_void_p(64))),
        "not a device",
    ),
    "overrun": (lambda: ("aclnnInplaceZero", Tensor([4], offset=1)), "beyond its storage"),
    "random offset": (lambda: ("aclnnInplaceBernoulli", Tensor([4]), 0.5, 0, 10), "multiple of 4"),
}


@pytest.mark.parametrize(("arguments", "message"), REFUSED.values(), ids=REFUSED)
def test_phase_one_refuses(arguments, message):
    client.check_refusal(message, *arguments())


def test_other_wrong_output_shapes_are_faults_of_the_kernel():
    out = Tensor([2, 3])
    launch("aclnnCat", [Tensor([2]), Tensor([2])], 0, out)
    with pytest.raises(CannError, match=r"aclnnCat failed.*shape \[2, 3\], not \[4\]"):
        out.read()


def test_a_view_is_written_and_nothing_else():
    whole = Tensor.of(np.zeros(6))
    launch(
        "aclnnInplaceOne", Tensor([2], storage=[6], strides=[3], offset=1, address=whole.address)
    )
    assert whole.read().tolist() == [0, 1, 0, 0, 1, 0]


def test_the_workspace_must_be_given():
    plan = Plan("aclnnInplaceZero", Tensor([2], storage=[4], strides=[2]))
    with pytest.raises(CannError, match="workspace"):
        call(plan.name, None, 0, plan, None)


def test_kernels_ignore_the_state_of_the_thread_that_waits():
    x, y = Tensor.of([[1.001]]), Tensor([1, 1])
    launch("aclnnMatmul", x, x, y, 0)
    with torch.autocast("cpu"), torch.profiler.profile() as profile:
        assert y.read() == np.float32(1.001) ** 2
    assert not profile.events()


def test_an_executor_serves_one_launch():
    plan = Plan("aclnnInplaceZero", Tensor([2]))
    plan.launch()
    with pytest.raises(CannError, match="destroyed"):
        plan.launch()


def test_a_repeatable_executor_rebinds_its_own_descriptors():
    x, y, other = Tensor.of([1]), Tensor([1]), Tensor.of([5])
    plan = Plan("aclnnNeg", x, y)
    call("aclSetAclOpExecutorRepeatable", plan)
    plan.launch()
    call("aclSetInputTensorAddr", plan, 0, x, other.address)
    call("aclSetOutputTensorAddr", plan, 0, y, other.address)
    plan.launch()
    assert (y.read(), other.read()) == (-1, -5)
    with pytest.raises(CannError, match="not among those"):
        call("aclSetTensorAddr", plan, 0, other, other.address)
    call("aclDestroyTensor", x)
    with pytest.raises(CannError, match="destroyed before the launch"):
        plan.launch()
    call("aclDestroyAclOpExecutor", plan)


def test_a_shape_that_depends_on_data_is_read_from_the_descriptor():
    out = Tensor([3, 1], "int64")
    plan = Plan("aclnnNonzero", Tensor.of([0, 4, 5]), out)
    with pytest.raises(CannError, match="depend on the data"):
        call("aclSetAclOpExecutorRepeatable", plan)
    plan.launch()
    sizes, rank = client.ctypes.POINTER(client.c_int64)(), c_uint64()
    call("aclGetViewShape", out, byref(sizes), byref(rank))
    assert sizes[: rank.value] == [2, 1]
    assert out.peek()[:2, 0].tolist() == [1, 2]


def test_the_private_cache_gives_an_executor_for_new_addresses():
    def probe(tensor):
        library().InitPTACacheThreadLocal()
        library().AddTensorAddrToCachedList(tensor.address)
        library().SetPTAHashKey(c_uint64(77))
        return client.create("PTAGetExecCache", 77, byref(c_uint64()))

    first, second = Tensor.of([1]), Tensor.of([2])
    assert not probe(first)
    launch("aclnnInplaceMuls", first, 3)
    call("aclnnInplaceMuls", None, 0, probe(second), None)
    library().UnInitPTACacheThreadLocal()
    assert (first.read(), second.read()) == (3, 6)


def test_gelu_is_the_tanh_approximation():
    x, y = torch.tensor([2.7]), Tensor([1])
    launch("aclnnGelu", Tensor.of(x.numpy()), y)
    assert y.read()[0] == pytest.approx(torch.nn.functional.gelu(x, approximate="tanh"), abs=1e-6)
    assert y.read()[0] != pytest.approx(torch.nn.functional.gelu(x), abs=1e-4)


def test_batch_norm_saves_the_variance():
    saved = Tensor([1])
    x = Tensor.of([[0], [4]])
    launch("aclnnBatchNorm", x, *[None] * 4, True, 0.1, 1e-5, Tensor([2, 1]), Tensor([1]), saved)
    assert saved.read()[0] == pytest.approx(4)


def test_the_attention_mask_is_true_where_attention_is_forbidden():
    query, key = Tensor.of(np.zeros((1, 1, 1, 1))), Tensor.of(np.zeros((1, 1, 2, 1)))
    value, mask, out = Tensor.of([[[[3], [5]]]]), Tensor.of([[1, 0]], "bool"), Tensor([1] * 4)
    launch(
        "aclnnFlashAttentionScore",
        *(query, key, value, None, None, None, mask, None, 1, 1, 99, 99, 1, b"BNSD", 0, 0),
        *(Tensor([1, 1, 1, 8]), Tensor([1, 1, 1, 8]), None, out),
    )
    assert out.read() == 5


def test_max_pool_gives_a_mask_and_no_indices():
    x, pooled, window = (
        Tensor([1, 1, 2, 2], format=client.NCHW),
        Tensor([1] * 4),
        ([2, 2], [2, 2], [0, 0], [1, 1], False),
    )
    with pytest.raises(CannError, match="INT8"):
        Plan("aclnnMaxPool2dWithMask", x, *window, pooled, Tensor([1] * 4, "int64"))


# Where each element of a logical tensor lies, with blocks of 16.
PLACES = {
    client.NC1HWC0: lambda s, n, c, h, w: (n, c // 16, h, w, c % 16),
    client.FRACTAL_Z: lambda s, n, c, h, w: (
        (c // 16 * s[2] + h) * s[3] + w,
        n // 16,
        n % 16,
        c % 16,
    ),
    client.FRACTAL_NZ: lambda s, m, n: (n // 16, m // 16, m % 16, n % 16),
    client.NDC1HWC0: lambda s, n, c, d, h, w: (n, d, c // 16, h, w, c % 16),
    client.FRACTAL_Z_3D: lambda s, n, c, d, h, w: (
        ((d * 2 + c // 16) * s[3] + h) * s[4] + w,
        n // 16,
        n % 16,
        c % 16,
    ),
}


@pytest.mark.parametrize("channels", [19, 32])
@pytest.mark.parametrize("format", PLACES)
def test_format_casts_put_each_element_in_its_place(format, channels):
    rank = PLACES[format].__code__.co_argcount - 1
    shape = (channels, channels, 2, 3, 4)[:rank]
    base = {2: client.ND, 4: client.NCHW, 5: client.NCDHW}[rank]
    values = np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)
    source, back = Tensor.of(values, format=base), Tensor(shape, format=base)
    sizes, count = client.ctypes.POINTER(client.c_int64)(), c_uint64()
    client.ask(
        "aclnnNpuFormatCastCalculateSizeAndFormat", source, format, 1, byref(sizes), byref(count)
    )
    packed = Tensor(shape, format=format, storage=sizes[: count.value])
    launch("aclnnNpuFormatCast", source, packed)
    launch("aclnnNpuFormatCast", packed, back)
    expected = np.zeros(packed.storage)
    expected[PLACES[format](shape, *np.indices(shape))] = values
    np.testing.assert_array_equal(packed.read(), expected)
    np.testing.assert_array_equal(back.read(), values)


@pytest.mark.parametrize(
    ("release", "has"), [("8.5", "False False"), ("9.0", "True False"), ("9.1", "True True")]
)
def test_a_release_lacks_what_came_later(release, has):
    code = """
        start()
        image = Tensor([1] * 4, format=NCHW)
        packed = Tensor([1] * 4, format=NC1HWC0, storage=[1, 1, 1, 1, 16])
        look_up = ctypes.CDLL(None).dlsym
        look_up.restype = c_void_p
        print(bool(look_up(c_void_p(library()._handle), b"aclnnCdist")))
        print(bool(Plan("aclnnNpuFormatCast", image, packed)._as_parameter_))
    """
    assert in_fresh_process(code, f"cann={release}").stdout.split() == has.split()


def test_a_legacy_operator_is_an_error_that_names_it():
    with pytest.raises(CannError, match="legacy operator Transpose"):
        no_tensors = 0, None, None
        call("aclopCompileAndExecute", b"Transpose", *no_tensors * 2, None, 0, 0, None, None)


@pytest.mark.parametrize("kernels", ["null", "costed"])
def test_without_kernels_calls_are_still_checked_and_traced(kernels, tmp_path):
    trace = tmp_path / "trace"
    code = """
        start()
        x = Tensor.of([1, 2])
        launch("aclnnInplaceMuls", x, float("inf"))
        print(x.read())
        Plan("aclnnInplaceRelu", Tensor([1], "float64"))
    """
    done = in_fresh_process(code, f"kernels={kernels},trace={trace}", check=False)
    assert done.stdout.strip() == "[1. 2.]"
    calls = {line["call"]: line for line in json_lines(trace)}
    assert calls["aclnnInplaceMuls"]["args"] == [
        {
            "dtype": "FLOAT",
            "format": "ND",
            "shape": [2],
            "strides": [1],
            "offset": 0,
            "storage": [2],
        },
        {"dtype": "DOUBLE", "value": "inf"},
    ]
    assert calls["aclnnInplaceReluGetWorkspaceSize"]["status"] == 161002
    assert calls["aclrtMemcpy"]["bytes"] == 8
