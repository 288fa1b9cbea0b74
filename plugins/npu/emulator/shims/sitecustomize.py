"""Arms the shims in each Python under `devicehub emulate`, and loads none until it is needed.

That Python may be any, such as a system tool's, so this uses only what starts with every one.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HERE = os.path.dirname(__file__)
#: After each of these modules has run, `patch(module)` of that one in devicehub_shims does.
_PATCHES = {
    "torch_npu.op_plugin.atb._atb_ops": "atb",
    "torchvision.extension": "vision",
    "triton.knobs": "triton_driver",
    "triton.backends.ascend.driver": "triton_driver",
    "triton.runtime.interpreter": "triton_driver",
}


class _Patcher:
    @staticmethod
    def find_spec(name: str, path: "list[str] | None", target: None = None) -> "ModuleSpec | None":
        if name not in _PATCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(_Patcher) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                # One loader may serve many modules, as a zip file's does.
                if module.__name__ == name:
                    __import__(f"devicehub_shims.{_PATCHES[name]}", fromlist="*").patch(module)

            spec.loader.exec_module = exec_module
        return spec


class _Supplier:
    """Stands last, so that a package which is really installed wins."""

    @staticmethod
    def find_spec(name: str, path: "list[str] | None", target: None = None) -> "ModuleSpec | None":
        # Any other library that found fla_npu would take it for one that works.
        if name in ("devicehub_shims", "acl") or (
            name == "fla_npu" and "vllm_ascend" in sys.modules
        ):
            return PathFinder.find_spec(name, [_HERE])
        return None


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Patcher)
sys.meta_path.append(_Supplier)
_run_shadowed_sitecustomize()
