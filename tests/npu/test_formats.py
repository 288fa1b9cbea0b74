"""The storage formats are really blocked, and values survive whatever is done to them."""

import copy
import ctypes
import itertools
import json

import numpy as np
import pytest
import torch
from devicehub_npu import emulate
from devicehub_npu.format_numbers import Format
from npu.traces import names, trace_of
from on_device import saved
from witness import evidence

import devicehub

pytestmark = pytest.mark.devices("npu")

BLOCKED = {
    Format.NC1HWC0: [(17,), (17, 5), (33, 5, 2), (2, 16, 4, 5), (2, 35, 3, 2)],
    Format.FRACTAL_Z: [(17,), (17, 5), (16, 32, 1, 1), (33, 17, 3, 2)],
    Format.FRACTAL_NZ: [(16, 32), (17, 33), (2, 17, 65), (2, 3, 1, 5), (2, 1, 2, 1, 2, 3, 5)],
    Format.NDC1HWC0: [(2, 17, 3, 2, 2), (1, 32, 2, 1, 3)],
    Format.FRACTAL_Z_3D: [(33, 17, 2, 3, 2), (2, 3, 1, 1, 1)],
}
EXAMPLES = [
    (format, (3, 17, 2, 2, 3)[: max(4, len(shapes[0]))]) for format, shapes in BLOCKED.items()
]


def packed_by_numpy(values, format):
    """Pad, split and transpose, as the axis names say."""

    def split(array, axis, block):
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, -array.shape[axis] % block)
        array = np.pad(array, padding)
        return array.reshape(*array.shape[:axis], -1, block, *array.shape[axis + 1 :])

    if format == Format.FRACTAL_NZ:
        matrices = values.reshape(-1, *values.shape[-2:])
        tiles = split(split(matrices, 2, 32 if values.itemsize == 1 else 16), 1, 16)
        return np.einsum("bMmNn->bNMmn", tiles)
    if values.ndim < 4:
        values = values.reshape((1, *values.shape, 1, 1)[:4])
    if values.ndim == 4:
        values = values[:, :, None]
    channels = split(values, 1, 16)
    if format in (Format.NC1HWC0, Format.NDC1HWC0):
        return np.einsum("nCcdhw->ndChwc", channels)
    return np.einsum("NnCcdhw->dChwNnc", split(channels, 0, 16))


def numbered(shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 101 + 1).reshape(shape).to(dtype)


def cast(tensor, format):
    import torch_npu

    return torch_npu.npu_format_cast(tensor.to("npu"), format)


def format_of(tensor):
    import torch_npu

    return torch_npu.get_npu_format(tensor)


def check_bytes():
    dtypes = [torch.float16, torch.float32, torch.int8, torch.int16, torch.int32, torch.bool]
    for (format, shapes), dtype in itertools.product(BLOCKED.items(), dtypes):
        for shape in shapes:
            values = numbered(shape, dtype)
            packed = cast(values, format)
            case = (format, dtype, shape)
            assert raw_bytes(packed) == packed_by_numpy(values.numpy(), format).tobytes(), case
            assert torch.equal(packed.cpu(), values), case


def raw_bytes(tensor):
    """Read through CANN itself, so that nothing of ours unpacks them."""

    packing = devicehub.formats.packing(tensor)
    size = torch.Size(packing.storage_shape).numel() * tensor.itemsize
    buffer = ctypes.create_string_buffer(size)
    torch.npu.synchronize()
    acl = ctypes.CDLL(str(emulate.installation() / "lib64/libascendcl.so"))
    address, count = ctypes.c_void_p(tensor.untyped_storage().data_ptr()), ctypes.c_size_t(size)
    assert acl.aclrtMemcpy(buffer, count, address, count, 2) == 0
    return buffer.raw


@pytest.mark.parametrize("release", ["8.5", "9.1"])
def test_bytes_match_numpy_with_and_without_canns_casts(release):
    calls = names(trace_of("from npu.test_formats import check_bytes; check_bytes()", cann=release))
    # Both routes were taken, whichever the release.
    assert {"aclnnNpuFormatCast", "aclnnInplaceCopy"} <= set(calls)


@evidence.needs_shared
def test_storage_shapes_are_torch_npus(device):
    for case in json.loads((evidence.SHARED / "data/formats.json").read_text()):
        tensor = torch.zeros(case["shape"], dtype=getattr(torch, case["dtype"]), device=device)
        if case["storage_shape"] is None or case.get("undersized"):
            with pytest.warns(UserWarning, match="stays in its base format"):
                refused = devicehub.formats.cast(tensor, case["format"])
            assert devicehub.formats.packing(refused) is None
        else:
            packing = devicehub.formats.packing(devicehub.formats.cast(tensor, case["format"]))
            assert list(packing.storage_shape) == case["storage_shape"], case
        if "created_as" in case or (case["storage_shape"] and not case.get("undersized")):
            assert format_of(cast(tensor, case["format"])) == case.get("created_as", case["format"])


@pytest.mark.parametrize(
    ("shape", "dtype", "format", "reason"),
    [
        ((4, 4), torch.float64, Format.FRACTAL_NZ, "does not hold float64"),
        ((2, 2, 2, 2, 2), torch.float32, Format.NC1HWC0, "at most 4 dimensions"),
        ((2, 2, 2), torch.float32, Format.FRACTAL_Z_3D, "exactly 5 dimensions"),
    ],
)
def test_what_a_format_cannot_hold_stays_in_the_base_format(device, shape, dtype, format, reason):
    values = numbered(shape, dtype)
    with pytest.warns(UserWarning, match=reason):
        result = cast(values, format)
    assert devicehub.formats.packing(result) is None
    assert torch.equal(result.cpu(), values)


def test_internal_formats_can_be_switched_off(device, monkeypatch):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", False)
    with pytest.warns(UserWarning, match="allow_internal_format"):
        assert format_of(cast(numbered((4, 4)), Format.FRACTAL_NZ)) == Format.ND


def test_bad_arguments_are_named(device):
    with pytest.raises(ValueError, match="7 is not a format"):
        cast(numbered((4, 4)), 7)
    with pytest.raises(RuntimeError, match="this one is on cpu"):
        format_of(numbered((4, 4)))


@pytest.mark.parametrize(
    ("shape", "formats"),
    [
        ((3, 17, 2, 5), ["NCHW", "NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"]),
        ((3, 17, 2, 2, 5), ["ND", "NCDHW", "NDC1HWC0", "FRACTAL_Z_3D", "FRACTAL_NZ"]),
    ],
)
def test_casts_between_any_two_formats(device, shape, formats):
    import torch_npu

    values = numbered(shape)
    for first, second in itertools.permutations([Format[name] for name in formats], 2):
        source = cast(values, first)
        result, view = cast(source, second), source[1:]
        assert (format_of(source), format_of(result)) == (first, second)
        assert torch_npu.npu_format_cast_(source, second) is source
        assert format_of(source) == second
        assert torch.equal(result.cpu(), values)
        assert torch.equal(view.cpu(), values[1:])


@pytest.mark.parametrize(("format", "shape"), EXAMPLES)
def test_operators_out_and_writes_through_views(device, format, shape):
    expected = numbered(shape)
    packed = cast(expected, format)
    assert torch.equal((packed * packed).sum(1).cpu(), (expected * expected).sum(1))
    assert format_of(packed) == format

    for tensor in (expected, packed):
        torch.add(tensor.clone(), 1, out=tensor)
        tensor.transpose(0, 1)[1].mul_(2)
        tensor.view(-1)[3::5] = -1
    assert torch.equal(packed.cpu(), expected)


@pytest.mark.parametrize(("format", "shape"), EXAMPLES)
def test_deepcopy_and_files(device, format, shape):
    values = numbered(shape)
    packed = cast(values, format)
    duplicate = copy.deepcopy(packed)
    file = saved([packed, packed[:, 1]])
    packed.zero_()
    assert torch.equal(duplicate.cpu(), values)
    for location in ("cpu", None):
        file.seek(0)
        whole, part = torch.load(file, map_location=location)
        assert torch.equal(whole.cpu(), values)
        assert torch.equal(part.cpu(), values[:, 1])


def test_gradients_pass_through_a_cast_and_a_packed_weight_stays_packed(device):
    weight = numbered((17, 33)).to(device).requires_grad_()
    packed = cast(weight, Format.FRACTAL_NZ)
    torch.nn.functional.linear(torch.ones(2, 33, device=device), packed).sum().backward()
    assert format_of(packed) == Format.FRACTAL_NZ
    assert torch.equal(weight.grad.cpu(), torch.full((17, 33), 2.0))
