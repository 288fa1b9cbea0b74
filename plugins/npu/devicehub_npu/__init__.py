"""The Huawei Ascend plugin. Its kernels, memory and streams are C++, in ``plugins/npu/csrc``.

PYTEST_DONT_REWRITE: `devicehub run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devicehub.plugin import (
    ActivationError,
    Collectives,
    Compiler,
    Conformance,
    Decomposition,
    Native,
    Status,
    Storage,
    VendorOperator,
    hookimpl,
)
from devicehub_npu import executors, launch_thread, library, runtime
from devicehub_npu.format_numbers import Format

if TYPE_CHECKING:
    import argparse
    from types import ModuleType

STAND_IN = Path(__file__).with_name("standin")


@hookimpl
def devicehub_status() -> Status:
    return runtime.status()


@hookimpl
def devicehub_configure(options: dict[str, Any]) -> None:
    origin = getattr(sys.modules.get("torch_npu"), "__file__", None)
    if origin and not Path(origin).is_relative_to(STAND_IN):
        raise ActivationError(
            "Huawei's torch_npu is already loaded, and holds PyTorch's one plugin device slot. "
            'Call devicehub.use("npu") before `import torch`, or start the program with '
            "`devicehub run -d npu`."
        )
    runtime.load(options.pop("emulate", None))
    executors.configure(options.pop("keep_executors", None))
    launch_thread.configure()


@hookimpl
def devicehub_device() -> Native:
    return Native.load(library.PATH, "devicehub_npu_device")


@hookimpl
def devicehub_allocator() -> Native:
    return Native.load(library.PATH, "devicehub_npu_allocator")


@hookimpl
def devicehub_storage() -> Storage:
    formats = {format.name: format.value for format in Format}
    return Storage(formats, Native.load(library.PATH, "devicehub_npu_storage"))


@hookimpl
def devicehub_kernels() -> list[Native | Decomposition]:
    from devicehub_npu.fused import inverse

    return [Native(library.kernel_table()), inverse.DECOMPOSITION]


@hookimpl
def devicehub_collectives() -> Collectives:
    return Collectives("hccl", Native.load(library.PATH, "devicehub_npu_collectives"))


@hookimpl
def devicehub_operators() -> list[VendorOperator]:
    from devicehub_npu import fused

    return fused.OPERATORS


@hookimpl
def devicehub_compiler() -> Compiler:
    def later(name: str) -> Callable[..., None]:
        return lambda graph: getattr(importlib.import_module(f"{__name__}.fusion"), name)(graph)

    return Compiler(fuse=later("fuse"), rewrite=later("rewrite"))


@hookimpl
def devicehub_packages() -> Path:
    return STAND_IN


@hookimpl
def devicehub_environment() -> dict[str, str]:
    return runtime.environment()


@hookimpl
def devicehub_activated(module: ModuleType) -> None:
    from devicehub_npu import device_module, hugging_face, recurrent, torchao_int4

    device_module.add_to(module)
    hugging_face.patch_on_import()
    torchao_int4.patch_on_import()
    recurrent.install()
    runtime.announce()


@hookimpl
def devicehub_definitions() -> dict[str, Callable[..., Any]]:
    from devicehub_npu.fused.genuine import DEFINITIONS

    return DEFINITIONS


@hookimpl
def devicehub_conformance() -> Conformance:
    from devicehub_npu import faults, settings

    expected = Path(__file__).with_name("expected_failures.txt")
    # A missing wait between streams shows on the emulator only in its late order.
    strictest = faults.run_late if runtime.is_emulated() else None
    checks, switches = executors.smoke_checks(), settings.current_precision
    return Conformance(None, settings.mantissa_bits(), expected, strictest, checks, switches)


@hookimpl
def devicehub_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    from devicehub_npu import emulate

    emulate.add_command(commands)
