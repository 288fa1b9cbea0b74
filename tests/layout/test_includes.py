"""C++ includes go one way: between folders in the order below, and between files with no cycle."""

import graphlib
import re
import shutil
from collections import Counter
from pathlib import PurePosixPath

import pytest
from processes import ROOT

CORE, NPU = "devicehub/csrc", "plugins/npu/csrc"
#: A folder may include itself and those before it.
LAYERS = {
    CORE: "runtime storage shape_rules calls plans dispatch torch_glue distributed python",
    NPU: ". collectives kernels",
}
MOST_FILES = 15
OF_ONE_KIND = {"kernels", "shape_rules"}


def includes(root):
    """What each file includes. A header and its source are one file, without a suffix."""
    found = {}
    for path in [*root.rglob("*.h"), *root.rglob("*.cpp")]:
        file = PurePosixPath(path.relative_to(root)).with_suffix("")
        names = re.findall(r'^#include "(.+)"', path.read_text(), re.M)
        assert all((root / name).exists() for name in names), f"{path}: give paths from {root}"
        others = {PurePosixPath(name).with_suffix("") for name in names} - {file}
        found.setdefault(file, set()).update(others)
    return found


def check_order(root, layers):
    graph, order = includes(root), layers.split()
    assert {str(file.parent) for file in graph} == set(order)
    for file, others in graph.items():
        for other in others:
            lower = order.index(str(other.parent)) <= order.index(str(file.parent))
            assert lower, f"{file} includes {other}, of a higher layer"
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("root", LAYERS)
def test_includes_go_one_way(root):
    check_order(ROOT / root, LAYERS[root])


@pytest.mark.parametrize(
    ("root", "file", "include", "complaint"),
    [
        (CORE, "runtime/allocator.cpp", "storage/spec.h", "higher layer"),
        (CORE, "plans/adapt.cpp", "plans/plan.h", "cycle"),
        (NPU, "device.cpp", "kernels/rms_norm.h", "higher layer"),
        (NPU, "errors.cpp", "cann.h", "cycle"),
    ],
)
def test_a_wrong_include_is_found(tmp_path, root, file, include, complaint):
    copy = shutil.copytree(ROOT / root, tmp_path / "csrc")
    (copy / file).write_text(f'#include "{include}"\n' + (copy / file).read_text())
    with pytest.raises((AssertionError, graphlib.CycleError), match=complaint):
        check_order(copy, LAYERS[root])


@pytest.mark.parametrize("root", LAYERS)
def test_no_folder_is_a_heap(root):
    sizes = Counter(str(file.parent) for file in includes(ROOT / root))
    assert {folder for folder, size in sizes.items() if size > MOST_FILES} <= OF_ONE_KIND
