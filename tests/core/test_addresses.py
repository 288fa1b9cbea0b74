"""Every route to a storage's address gives base-format data, or is refused."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from on_device import saved
from processes import run_code
from torch.testing import assert_close

from devicehub import formats

FRACTAL_NZ = 29


@pytest.fixture
def pair(device):
    """Values, and a tensor of them that is packed where the plugin has formats."""
    values = torch.randn(17, 33).half()
    moved = values.to(device)
    return values, formats.cast(moved, FRACTAL_NZ) if device.type == "npu" else moved


def on(storage, like):
    return torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage).view(-1, 33)


ALIASES = {
    "capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "torch.to_dlpack": lambda x: torch.from_dlpack(torch.to_dlpack(x)),
    "protocol": torch.from_dlpack,
    "asarray": lambda x: torch.asarray(x.__dlpack__()),
    "slice": lambda x: on(x.untyped_storage()[:], x),
    "typed slice": lambda x: on(x._typed_storage()._untyped_storage[0 : x.nbytes], x),
    "set_": lambda x: on(x.untyped_storage(), x),
    "queue": lambda x: pickle.loads(ForkingPickler.dumps(x)),
}
COPIES = {
    "clone": lambda x: on(x.untyped_storage().clone(), x),
    "cpu": lambda x: on(x.untyped_storage().cpu(), x),
    "tolist": lambda x: (
        torch.tensor(x.untyped_storage().tolist()).byte().view(x.dtype).view(-1, 33)
    ),
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "older format": lambda x: torch.load(saved(x, _use_new_zipfile_serialization=False)),
    "dlpack copy": lambda x: torch.from_dlpack(x, copy=True),
    "lazy clone": torch._lazy_clone,
}
#: All that a storage can do. Each of these is tried here, or reads no data, or raises on a device.
STORAGE_METHODS = """
    __delitem__ __getitem__ __len__ __setitem__ __new__ _byteswap _cdata _check_and_adjust_size
    _expired _fix_weakref _free_weak_ref _get_filename _get_shared_fd _new_shared_cuda
    _new_shared_fd_cpu _new_shared_filename_cpu _new_using_fd_cpu _new_using_filename_cpu
    _new_with_file _new_with_weak_ptr _release_ipc_counter_cuda _resize_with_addr_ _set_cdata
    _set_from_file _share_cuda_ _share_fd_cpu_ _share_filename_cpu_ _shared_decref _shared_incref
    _swap_data_ptr_ _weak_ref _write_file copy_ data_ptr device element_size fill_ from_buffer
    from_file is_shared nbytes new resizable resize_
"""


@pytest.mark.parametrize("route", ALIASES)
def test_an_alias_has_the_values_and_stays_one(device, pair, route):
    values, x = pair
    alias = ALIASES[route](x)
    assert_close(alias.cpu(), values)
    if device.type == "npu":
        with pytest.warns(UserWarning) if route != "set_" else torch.no_grad():
            formats.cast_(x, FRACTAL_NZ)
    alias[3].zero_(), x[5].zero_()
    assert_close([alias.cpu(), x.cpu()], [values.index_fill(0, torch.tensor([3, 5]), 0)] * 2)


@pytest.mark.parametrize("route", COPIES)
def test_a_copy_has_the_values_and_leaves_the_format(device, pair, route):
    values, x = pair
    before = formats.packing(x)
    assert_close(COPIES[route](x).cpu(), values)
    assert formats.packing(x) == before


def test_a_deep_copy_has_the_format(device, pair):
    values, x = pair
    originals = [x, torch.nn.Parameter(x)]
    for copied in copy.deepcopy(originals):
        assert formats.packing(copied) == formats.packing(x) and not copied.is_set_to(x)
        assert_close(copied.detach().cpu(), values)
    whole, row = copy.deepcopy([x, x[2]])
    row.zero_()
    assert whole[2].count_nonzero() == 0 < x[2].count_nonzero()


def test_a_view_leaves_through_dlpack(device, pair):
    values, x = pair
    assert_close(torch.from_dlpack(x[2:, ::2]).cpu(), values[2:, ::2])


@pytest.mark.parametrize(
    "write",
    [
        lambda storage: storage.byteswap(torch.float16),
        lambda storage: storage.fill_(60),
        lambda storage: storage.__setitem__(slice(70, 80), 60),
        lambda storage: storage.__setitem__(71, 60),
        lambda storage: storage[66:132].copy_(torch.ones(33).half().untyped_storage()),
        lambda storage: storage.resize_(2000),
    ],
)
def test_writes_through_a_storage(device, pair, write):
    for tensor in pair:
        write(tensor.untyped_storage())
    assert_close(pair[1].cpu(), pair[0], equal_nan=True)


@pytest.mark.devices("npu")
def test_a_tensor_on_a_bare_packed_address_is_refused(device, pair):
    _, x = pair
    storage = torch._C._construct_storage_from_data_pointer(x[2].data_ptr(), x.device, 66)
    with pytest.raises(RuntimeError, match="bare address"):
        on(storage, x).cpu()


def test_no_storage_method_is_unaccounted_for():
    methods = set(vars(torch._C.StorageBase)) - {"__doc__", "__module__"}
    assert not methods - set(STORAGE_METHODS.split())


@pytest.mark.devices("opaque")
def test_what_promises_another_process_an_alias_is_refused(device):
    from torch.multiprocessing.reductions import reduce_tensor

    with pytest.raises(RuntimeError, match="cannot be shared between processes"):
        reduce_tensor(torch.ones(2).to(device))
    model = torch.nn.Linear(2, 2).to(device).share_memory()
    with pytest.raises(RuntimeError, match=r"as share_memory_\(\) asks"):
        ForkingPickler.dumps(model)
    assert reduce_tensor(torch.ones(2))
    x = torch.ones(2).to(device)
    pickle.loads(ForkingPickler.dumps(x)).copy_(torch.zeros(2))
    assert x.tolist() == [1, 1]


def test_names_imported_before_activation_are_covered():
    code = """
        import devicehub, pytest, torch
        from torch.multiprocessing.reductions import reduce_tensor
        from torch.utils.dlpack import to_dlpack

        x = devicehub.formats.cast(torch.eye(17, device=devicehub.use("npu")), 29)
        assert torch.from_dlpack(to_dlpack(x)).cpu().equal(torch.eye(17))
        rebuild, arguments = reduce_tensor(x)
        assert arguments[6] == 0 and rebuild(*arguments).is_set_to(x)
    """
    run_code(code)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_in_both_file_formats(device, layout, zipped):
    dense = torch.tensor([[0.0, 2], [3, 0], [0, 4]])
    sparse = dense.to_sparse(layout=layout).to(device)
    file = saved(sparse, _use_new_zipfile_serialization=zipped)
    on_cpu = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert_close(on_cpu.to_dense(), dense)
    assert_close(torch.load(file).to_dense(), dense.to(device))

    class AsTheFirstReleaseWroteIt:
        def __reduce__(self):
            arguments = sparse.cpu(), sparse.dtype, str(sparse.device), False
            return torch._utils._rebuild_device_tensor_from_cpu_tensor, arguments

    earlier = torch.load(saved(AsTheFirstReleaseWroteIt(), _use_new_zipfile_serialization=zipped))
    assert_close(earlier.to_dense(), dense.to(device))
