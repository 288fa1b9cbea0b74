"""The order of the Python source. An import inside a function, or only for types, counts too."""

import ast
import collections
import graphlib
import re

import pytest
import torch
from processes import ROOT

import devicehub
from devicehub._torch import private

#: In each package, a module may import only those that stand before it. Others stand first.
ORDER = {
    "devicehub": "isolation _bridge plugin hookspecs registry _torch decompositions formats fx "
    "_core verdict parity suite cli pytest_plugin __main__",
    "devicehub.parity": "report calls reproduce probes recording crashes faults session steps "
    "ranks run_log watching launched replaying end_to_end comparing",
    "devicehub.suite": "selection report samples contract run",
}
#: ``plugin.py`` hands this on to plugins, and its two runtime controls call the bridge.
BELOW_EVERYTHING = ("devicehub._torch.imports", "devicehub._bridge")
PACKAGES = ["devicehub", "plugins/*/devicehub_*", "examples/*/devicehub_*"]
SOURCES = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for pattern in PACKAGES
    for package in ROOT.glob(pattern)
    for file in package.rglob("*.py")
    if not {"templates", "emulated_cann"} & set(file.parts) and package.suffix != ".egg-info"
}
TREES = {name: ast.parse(file.read_text()) for name, file in SOURCES.items()}
CORE = [name for name in SOURCES if name.partition(".")[0] == "devicehub"]


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(module):
    """The project's own modules that it imports."""
    found = set()
    for name in imported_names(TREES[module]):
        found.add(name if name in (*SOURCES, "devicehub._bridge") else name.rpartition(".")[0])
    return found & SOURCES.keys() - {module, "devicehub"}


def test_no_import_cycle():
    graphlib.TopologicalSorter({module: imports(module) for module in SOURCES}).prepare()


@pytest.mark.parametrize("package", ORDER)
def test_layers_depend_one_way(package):
    def layer(module):
        inside = module.startswith(f"{package}.") and module not in BELOW_EVERYTHING
        return (
            ORDER[package].split().index(module.split(".")[package.count(".") + 1])
            if inside
            else -1
        )

    members = [module for module in CORE if module.startswith(f"{package}.")]
    assert not [(m, other) for m in members for other in imports(m) if layer(other) > layer(m)]


def test_plugins_import_only_the_public_interface():
    public = {f"devicehub.{name}" for name in devicehub.__all__}
    for module in SOURCES.keys() - CORE:
        for name in imported_names(TREES[module]):
            if name.startswith("devicehub."):
                assert name not in CORE or name in public, module
                assert {name, name.rpartition(".")[0]} & public, module


def test_the_core_names_no_vendor():
    for module in CORE:
        code = ast.unparse(TREES[module])
        assert not re.findall(r"(?i)hf32|\bhccl|aclnn|ascend|torch_npu|fractal_", code), module


#: A vendor's operators are ``npu.name``.
OWNERS = "self", "npu"


def private_names(tree):
    """Names with an underscore that are not the file's own, Python's, or operators."""
    used = [
        part for name in imported_names(tree) if name[:6] == "torch." for part in name.split(".")
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in OWNERS:
            used.append(node.attr)
            if ast.unparse(node.value) == "torch._C":
                used.append(f"_{node.attr.lstrip('_')}")
    pythons = {"_replace", "_fields", "_exit", "_getframe", "_SubParsersAction", "_end"}
    names = {name for name in used if re.match(r"_[^_]", name)} - pythons
    return {name for name in names if not hasattr(torch.ops.aten, name)}


def test_torchs_private_names_are_in_one_folder_and_one_table():
    listed = {f"_{word.lstrip('_')}" for word in re.findall(r"\w+", str(private.NEEDS))}
    for module in [*CORE, *(name for name in SOURCES if ".fusion" in name)]:
        allowed = listed | {"_boxed_call"} if module.startswith("devicehub._torch") else set()
        assert private_names(TREES[module]) <= allowed, module


def test_no_folder_is_a_heap():
    files = collections.Counter(file.parent for file in SOURCES.values() if file.stem != "__init__")
    # The decompositions are all of one kind.
    assert {folder.name for folder, count in files.items() if count > 15} <= {"decompositions"}
