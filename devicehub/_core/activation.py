"""``use()``: everything is checked first, and only then is torch's one device slot taken."""

from __future__ import annotations

import contextlib
import importlib.util
import keyword
import os
import re
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from devicehub import registry
from devicehub._core import missing_kernels, routing
from devicehub._torch import hugging_face
from devicehub.plugin import ActivationError, Conformance, Status

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    import pluggy
    import torch


@dataclass(frozen=True)
class ActivePlugin:
    name: str
    hooks: pluggy.HookRelay
    formats: Mapping[str, int]

    @property
    def status(self) -> Status:
        return registry.status(self.name)

    @property
    def conformance(self) -> Conformance:
        return self.hooks.devicehub_conformance() or Conformance()


BUILT_FOR = Path(__file__).parent.with_name("built_for_torch.txt")

_lock = threading.RLock()
_active: ActivePlugin | None = None
_activating: str | None = None


def active() -> ActivePlugin | None:
    """The plugin that holds torch's device slot."""
    return _active


def under_way() -> bool:
    return _activating is not None


def use(
    name: str | None = None,
    *,
    fallback: routing.Policy | None = None,
    set_default: bool = False,
    **options: Any,
) -> torch.device:
    """Activate the plugin ``name`` (default: ``$DEVICEHUB_DEVICE``) and return its device.

    ``fallback`` says what happens when an operator has to run on the CPU: ``"warn"`` once for each
    operator, ``"error"`` or ``"allow"``. Left out, it stays as it is; it starts as
    ``$DEVICEHUB_FALLBACK``, or ``"warn"``. ``set_default`` also makes the device torch's default.
    Other keywords belong to the plugin.
    """
    global _activating
    with _lock:
        holder = _active.name if _active else _activating
        name = name or holder or os.environ.get("DEVICEHUB_DEVICE")
        if not name:
            raise ActivationError(
                f"Name a device, or set DEVICEHUB_DEVICE: one of {', '.join(registry.installed())}."
            )
        hooks = registry.load(name)
        if holder not in (None, name):
            raise ActivationError(
                f"Cannot use {name!r}: {holder!r} is active, and PyTorch allows one plugin device "
                "per process. Start another process, or compare the two with "
                f"devicehub.parity.compare(..., devices=({holder!r}, {name!r}))."
            )
        if fallback is not None:
            routing.check_policy(fallback)
        if holder is None:
            policy = routing.check_policy(
                fallback or os.environ.get("DEVICEHUB_FALLBACK") or "warn"
            )
            _activating = name
            try:
                _activate(name, hooks, options, policy)
            finally:
                _activating = None
        elif options:
            _configure(name, hooks, options)
        if _active is None:
            # One of the plugin's own modules asked in the middle of activation.
            return None  # type: ignore[return-value]
        if fallback is not None:
            routing.set_policy(fallback)

    import torch

    device = torch.device(name)
    if set_default:
        torch.set_default_device(device)
    return device


def _configure(name: str, hooks: pluggy.HookRelay, options: dict[str, Any]) -> None:
    with registry.blaming(name, "devicehub_configure"):
        hooks.devicehub_configure(options=options)
    if options:
        raise ActivationError(f"The plugin {name!r} has no option {', '.join(options)}: drop it.")


def _activate(
    name: str, hooks: pluggy.HookRelay, options: dict[str, Any], policy: routing.Policy
) -> None:
    global _active
    check_name(name)
    hugging_face.check_no_device_is_chosen(name)
    _configure(name, hooks, options)
    torch = import_torch()
    _check_torch()
    check_name_is_free(name, torch)

    from devicehub._core import binding
    from devicehub._torch import device_module

    try:
        formats = binding.bind(name, hooks)
    except ActivationError as error:
        # With no driver, say, the plugin knows the remedy better than the core does.
        if not (status := registry.status(name)).available and status.remedy:
            raise ActivationError(
                f"The plugin {name!r} cannot run here: {status.summary}. {status.remedy}"
            ) from error
        raise
    module = device_module.create(name)
    binding.install(name, module)
    routing.set_policy(policy)
    _active = ActivePlugin(name, hooks, formats)
    add_packages(name)
    hugging_face.forget_detected_devices()
    with registry.blaming(name, "devicehub_activated"):
        hooks.devicehub_activated(module=module)
    if os.environ.get("DEVICEHUB_MISSING_KERNELS"):
        missing_kernels.report_at_exit()


def add_packages(name: str) -> None:
    """Make the packages that come with a plugin importable."""
    with registry.blaming(name, "devicehub_packages"):
        folder = registry.load(name).devicehub_packages()
    if folder and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z]+(_[a-z]+)*", name) or keyword.iskeyword(name):
        raise ActivationError(
            f"{name!r} cannot name a PyTorch device: use lower-case letters, with single "
            "underscores between words, no digits or hyphens, and no keyword of Python."
        )


def check_name_is_free(name: str, torch: ModuleType) -> None:
    """A device gets ``torch.NAME``, and ``NAME()`` and ``is_NAME`` on some of torch's classes."""
    owners = [
        torch.Tensor,
        torch.nn.Module,
        torch.nn.utils.rnn.PackedSequence,
        torch.UntypedStorage,
    ]
    taken = hasattr(torch, name) or bool(importlib.util.find_spec(f"torch.{name}"))
    taken = taken or any(hasattr(each, a) for each in owners for a in (name, f"is_{name}"))
    with contextlib.suppress(RuntimeError):
        taken = taken or bool(torch.device(name))
    if taken:
        raise ActivationError(f"torch already uses the name {name!r}: give the device another.")


@contextlib.contextmanager
def no_other_backends() -> Iterator[None]:
    """While torch is imported, keep other installed backends from taking the slot."""
    switch = "TORCH_DEVICE_BACKEND_AUTOLOAD"
    before = os.environ.get(switch)
    os.environ[switch] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before


def import_torch() -> ModuleType:
    with no_other_backends():
        torch = importlib.import_module("torch")
    if problem := torch_mismatch(torch.__version__):
        raise ActivationError(problem)
    return torch


def torch_mismatch(version: str) -> str | None:
    """Why the compiled bridge cannot load beside this version of torch, if it cannot."""
    if not BUILT_FOR.exists():
        return (
            f"devicehub was imported from its source folder, {BUILT_FOR.parent}, where nothing is "
            "built: start Python in another folder, or run `make build`."
        )
    if not any(BUILT_FOR.parent.glob("_bridge*.so")):
        return (
            "This build of devicehub has only `devicehub emulate`: install it again without "
            "-DDEVICEHUB_EMULATOR=ONLY in CMAKE_ARGS."
        )
    built_for = BUILT_FOR.read_text()
    if version.split(".")[:2] == built_for.split("."):
        return None
    return (
        f"devicehub was built for torch {built_for} but torch {version} is installed: rebuild it "
        "with `pip install --force-reinstall --no-deps --no-cache-dir .` in its source folder. "
        "docs/install.md has the other installers."
    )


def _check_torch() -> None:
    from devicehub._torch import private

    if problem := private.problem("devicehub.use"):
        raise ActivationError(problem)
    holder = private.get_privateuse1_backend_name()
    if holder != "privateuseone":
        raise ActivationError(
            f"Another package already holds PyTorch's one plugin device slot, as {holder!r}. Call "
            "devicehub.use() before `import torch`, or start the program with `devicehub run`."
        )
