"""Makes a program that names CUDA run on the active device. torch has no interface for this, so
the functions that take a device are wrapped; the operators themselves cost no more than before."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from devicehub._torch import private
from devicehub._torch.device_module import cards

LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
OTHER_FUNCTIONS = (
    *("normal", "load", "set_default_device", "get_device_module"),
    *("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"),
)
TENSOR_METHODS = ("to", "type", "new_empty", "new_empty_strided", "new_zeros", "new_ones")
MEMORY_TOOLS = ("_record_memory_history", "_snapshot", "_dump_snapshot", "_set_allocator_settings")
KEYWORDS = ("device", "device_type", "map_location", "device_id", "activities", "dtype")


def _translated(value: Any) -> Any:
    name = cards.device_type()
    if isinstance(value, str):
        return re.sub(r"^(torch\.)?cuda(?=$|:\d+$|\.\w+Tensor$)", rf"\g<1>{name}", value)
    if isinstance(value, torch.device):
        return torch.device(name, value.index) if value.type == "cuda" else value
    if isinstance(value, dict):
        return {**value, **{_translated(key): _translated(item) for key, item in value.items()}}
    if isinstance(value, list | tuple | set) and value:
        activity = torch.profiler.ProfilerActivity
        if isinstance(next(iter(value)), activity):
            return [activity.PrivateUse1 if item == activity.CUDA else item for item in value]
    return value


def _wrap(owner: Any, names: Iterable[str], translate: Callable[[Any], Any] = _translated) -> None:
    for name in names:
        setattr(owner, name, _wrapped(getattr(owner, name), translate, name == "__init__"))


def _wrapped(
    function: Callable[..., Any], translate: Callable[[Any], Any], skipped: int = 0
) -> Callable[..., Any]:
    """The first ``skipped`` arguments are left alone: Dynamo cannot look at a half-built object."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for key in kwargs.keys() & {*KEYWORDS, "backend"}:
            kwargs[key] = translate(kwargs[key])
        return function(*args[:skipped], *map(translate, args[skipped:]), **kwargs)

    if builtin := private.find_builtin(function):
        private.register_builtin(wrapper, builtin)  # for TorchScript
    return wrapper


def _subclass(base: type) -> type:
    """For a class of torch's C++, whose constructor cannot be replaced."""

    class Alias(type(base)):  # type: ignore[misc]
        """Classes that derive from the alias behave as usual."""

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(base if cls is alias else cls, other)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _wrapped(base if cls is alias else super().__call__, _translated)(
                *args, **kwargs
            )

    alias: type = Alias(base.__name__, (base,), {"__module__": base.__module__})
    return alias


def _restore_cuda_storage(storage: Any, location: str) -> Any:
    """For checkpoints that were written on a GPU."""
    if (translated := _translated(location)) == location:
        return None
    return torch.serialization.default_restore_location(storage, translated)


def _alias_the_module(name: str) -> None:
    module = torch.get_device_module(name)
    cards.accepted_types.add("cuda")
    for public in torch.cuda.__all__:
        if public in vars(module):
            value = getattr(module, public)
            if public in ("amp", "memory", "random"):  # programs import from these by name
                theirs = vars(getattr(torch.cuda, public))
                shared = [key for key in theirs.keys() & vars(value).keys() if key[0] != "_"]
                shared += [key for key in MEMORY_TOOLS if public == "memory"]
                theirs.update({key: getattr(value, key) for key in shared})
            elif public not in ("graphs", "streams"):
                setattr(torch.cuda, public, value)
    vars(torch.cuda)["CUDAGraph"] = module.Graph


def _alias_the_backend(backend: str) -> None:
    def translate(value: Any) -> Any:
        if isinstance(value, str) and "://" not in value:
            value = re.sub(r"\bcuda:(?=\D)", f"{cards.device_type()}:", value)
            value = re.sub(r"\bnccl\b", backend, value)
        return _translated(value)

    _wrap(dist, ["init_process_group", "new_group"], translate)
    _wrap(dist.device_mesh, ["init_device_mesh"])
    _wrap(dist.device_mesh.DeviceMesh, ["__init__"])
    vars(dist)["init_device_mesh"] = dist.device_mesh.init_device_mesh
    vars(dist)["is_nccl_available"] = lambda: True


@functools.cache
def alias_cuda(collective_backend: str) -> None:
    """From now on "cuda" means the active device, and "nccl" its backend for collectives."""
    private.require("devicehub.alias_cuda")
    name = cards.device_type()
    _alias_the_module(name)
    constructors = {function.__name__: function for function in private.device_constructors()}
    factories = [key for key, function in constructors.items() if vars(torch).get(key) is function]
    _wrap(torch, [*factories, *(f"{kind}_like" for kind in LIKE), *OTHER_FUNCTIONS])
    vars(torch.get_device_module)["cache_clear"] = torch.get_device_module.__wrapped__.cache_clear  # type: ignore[attr-defined]
    _wrap(torch.fft, ["fftfreq", "rfftfreq"])
    # `with torch.device(...)` knows the factories by identity, under either form.
    private.device_constructors().update(private.device_constructors.__wrapped__())
    _wrap(torch.Tensor, [*TENSOR_METHODS, "new_full", "new_tensor"])
    _wrap(torch.nn.Module, ["to", "to_empty"])
    _wrap(torch.amp, ["custom_fwd", "custom_bwd"])
    for configured in (
        torch.autocast,
        torch.GradScaler,
        torch.profiler.profile,
        private.DeviceContext,
    ):
        _wrap(configured, ["__init__"])
    vars(torch).update({kind: _subclass(vars(torch)[kind]) for kind in ("Generator", "Event")})
    torch.serialization.register_package(15, lambda storage: None, _restore_cuda_storage)
    for owner in (torch.Tensor, torch.nn.Module, torch.UntypedStorage):
        owner.cuda = _wrapped(getattr(owner, name), _translated)  # type: ignore[method-assign]
    torch.Tensor.is_cuda = getattr(torch.Tensor, f"is_{name}")
    if dist.is_available():
        _alias_the_backend(collective_backend)
