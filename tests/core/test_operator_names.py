"""The C++ core lists operators by name. A name that torch drops would just stop matching."""

import re

import pytest
import torch
from processes import ROOT


def listed(file, table):
    source = (ROOT / "devicehub/csrc" / file).read_text()
    body = re.search(rf"{table}(\[\])? =(.*?);", source, re.S)[2]
    return set(" ".join(re.findall(r'"(.*?)"', body)).split())


def operators(*keys):
    """The names of torch's operators, or of those with a kernel under one of the keys."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return {
        name.removeprefix("aten::").partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if not keys or any(has_kernel(name, key) for key in keys)
    }


def test_the_operators_with_traits_exist():
    assert listed("calls/operator.cpp", "kTraits") - {"devicehub::repack"} < operators()


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        ("kSafeIfSparse", ["SparseCPU", "SparseCsrCPU"]),
        ("kSafeInCoo", ["SparseCPU"]),
        ("kSafeInCompressed", ["SparseCsrCPU"]),
        ("kSafeInNested", ["NestedTensorCPU"]),
    ],
)
def test_the_borrowed_sparse_kernels_exist(table, keys):
    names = listed("torch_glue/sparse.cpp", table)
    assert names and not names - {name.removesuffix("_") for name in operators(*keys)}
