"""Every hook that a plugin can implement.

A plugin is a module named by an entry point in the group ``devicehub``; the entry point's name is
the device's name. Mark each hook with ``devicehub.plugin.hookimpl``. Hooks never run per operator;
docs/plugin_reference.md says when they do. They must not start the hardware. The module, and the
hooks marked "before torch", must not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import argparse
    from collections.abc import Callable, Iterable, Mapping
    from pathlib import Path
    from types import ModuleType

    import torch

    from devicehub.plugin import (
        Allocator,
        Buffers,
        Collectives,
        Compiler,
        Conformance,
        Decomposition,
        Device,
        Kernel,
        Native,
        Status,
        Storage,
        TorchCpuKernels,
        VendorOperator,
    )

hookspec = pluggy.HookspecMarker("devicehub")


# Device


@hookspec(firstresult=True)
def devicehub_status() -> Status:
    """Optional, before torch. Say whether the device can run here, without activating it."""
    raise NotImplementedError


@hookspec
def devicehub_configure(options: dict[str, Any]) -> None:
    """Optional, before torch. Pop the keywords of ``use()`` that the plugin knows.

    Keywords left over are an error. Raise ``ActivationError`` if the device cannot start. A later
    ``use()`` with keywords calls this again: raise if they ask for a change that is now too late.
    """


@hookspec(firstresult=True)
def devicehub_device() -> Device | Native:
    """Required. Return the cards, with their streams and events (``dh_device_api``)."""
    raise NotImplementedError


@hookspec(firstresult=True)
def devicehub_missing_dtypes() -> Iterable[torch.dtype]:
    """Optional. Return the dtypes that the device cannot compute in. No kernel is shown one."""
    raise NotImplementedError


# Allocator


@hookspec(firstresult=True)
def devicehub_allocator() -> Allocator | Buffers | Native:
    """Required. Return raw memory and copies (``dh_allocator_api``); the core does the caching.

    A runtime that has no byte addresses returns its typed buffers.
    """
    raise NotImplementedError


# Storage


@hookspec(firstresult=True)
def devicehub_storage() -> Storage:
    """Optional. Return the formats that a storage can have besides the base format."""
    raise NotImplementedError


# Kernels


@hookspec(firstresult=True)
def devicehub_kernels() -> Iterable[Kernel | Decomposition | Native | TorchCpuKernels]:
    """Optional. Return kernels, in order of preference; a ``Native`` is a ``dh_kernel_api``."""
    raise NotImplementedError


@hookspec(firstresult=True)
def devicehub_operators() -> Iterable[VendorOperator]:
    """Optional. Return operators that torch lacks. ``devicehub_kernels`` may then serve them."""
    raise NotImplementedError


@hookspec(firstresult=True)
def devicehub_compiler() -> Compiler:
    """Optional. Return what ``torch.compile`` does with the device's graphs."""
    raise NotImplementedError


# Extras


@hookspec(firstresult=True)
def devicehub_packages() -> Path:
    """Optional, before torch. Return a folder to put first on ``sys.path`` while active."""
    raise NotImplementedError


@hookspec(firstresult=True)
def devicehub_environment() -> dict[str, str]:
    """Optional, before torch. Return the variables that ``devicehub run`` sets for its command."""
    raise NotImplementedError


@hookspec
def devicehub_activated(module: ModuleType) -> None:
    """Optional. The device works now: add the vendor's own names to ``torch.<device>``."""


@hookspec(firstresult=True)
def devicehub_collectives() -> Collectives:
    """Optional. Return the device's library for ``torch.distributed`` (``collectives.h``).

    Without one, collectives pass through the host.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def devicehub_reference() -> Callable[[Any, tuple[Any, ...], Mapping[str, Any]], Any]:
    """Optional. Return ``reference(function, args, kwargs)``, against which devices are judged.

    Called if the user chooses the plugin as the reference, without activating it.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def devicehub_definitions() -> Mapping[str, Callable[..., Any]]:
    """Optional. Return plain PyTorch forms of the operators of the vendor's own backend, by name.

    Parity checks that backend by them, without activating the plugin. Their namespace must be the
    plugin's name. Each gets all arguments by name, and returns its leading results, with None for
    any that is not to be compared. It raises ``NotImplementedError`` for a call it cannot judge.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def devicehub_conformance() -> Conformance:
    """Optional. Declare dtypes, working precision and expected failures. Called when needed."""
    raise NotImplementedError


@hookspec
def devicehub_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Optional, before torch. Add subcommands to ``devicehub``, without activation.

    Give each parser a default ``main``: a function from the parsed arguments to an exit status.
    """
