"""An accelerator for Lightning's Trainer and Fabric.

Their registry only gives it a name. They would still not choose it for "auto", would put a model
for one card on the CPU, and would autocast for CUDA.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from devicehub._torch import imports
from devicehub._torch.device_module import cards, memory, random

CONNECTORS = {
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
}
SEEDING = ("lightning.fabric.utilities.seed", "lightning_fabric.utilities.seed")
MIXED = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class Accelerator:
    """Each package gets a class made of this and its own base class."""

    #: As on CUDA, a notebook takes one card unless it asks for more.
    interactive = False
    name = staticmethod(cards.device_type)
    is_available = staticmethod(cards.is_available)
    setup_device = staticmethod(cards.set_device)
    teardown = staticmethod(memory.empty_cache)
    get_device_stats = staticmethod(memory.memory_stats)

    @classmethod
    def auto_device_count(cls) -> int:
        return 1 if cls.interactive else cards.device_count()

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """Takes a number of cards, -1 for all, or their indices; any of these as a string too."""
        present, asked = range(cards.device_count()), devices
        if isinstance(asked, str):
            numbers = [int(each) for each in asked.split(",") if each.strip()]
            asked = numbers if "," in asked else int(asked)
        if isinstance(asked, int):
            asked = present if asked == -1 else range(asked)
        if not asked or len(set(asked).intersection(present)) < len(asked):
            raise ValueError(
                f"devices={devices!r} must name distinct {cards.device_type()} cards, of which "
                f"there are {len(present)}."
            )
        return list(asked)

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        return [cards.card_device(card) for card in cls.parse_devices(devices)]


def install(_: str) -> None:
    for name in CONNECTORS:
        imports.after_import(name, functools.partial(_or_warn, _connect))
    for name in SEEDING:
        imports.after_import(name, functools.partial(_or_warn, _keep_random_state))


def _or_warn(patch: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        patch(module)
    except AttributeError as error:
        message = f"This release of Lightning may not train on {cards.device_type()}: {error}."
        warnings.warn(message, stacklevel=1)


def _wrap(owner: type, name: str, is_ours: Callable[[Any], bool], ours: Callable[..., Any]) -> None:
    """Where ``is_ours``, the method becomes ``ours(self, original)``."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any) -> Any:
        return ours(self, original) if is_ours(self) else original(self)

    setattr(owner, name, method)


def _connect(module: Any) -> None:
    name, connector = cards.device_type(), getattr(module, CONNECTORS[module.__name__])
    is_fabric = hasattr(module, "ACCELERATOR_REGISTRY")
    registry = module.ACCELERATOR_REGISTRY if is_fabric else module.AcceleratorRegistry
    members = {"__module__": module.__name__, "interactive": vars(module).get("_IS_INTERACTIVE")}
    accelerator = type(f"{name.upper()}Accelerator", (Accelerator, module.Accelerator), members)
    setattr(module, accelerator.__name__, accelerator)  # where pickle looks for it
    registry.register(name, accelerator, description=f"The device {name}", override=True)

    def is_chosen(self: Any) -> bool:
        return isinstance(self.accelerator, Accelerator)

    def is_aliased(self: Any) -> bool:
        return self._accelerator_flag == "cuda" and "cuda" in cards.accepted_types

    for method, condition, ours in [
        ("_set_parallel_devices_and_init_accelerator", is_aliased, _in_cudas_place),
        ("_choose_strategy", is_chosen, _choose_strategy),
        ("_check_strategy_and_fallback", is_chosen, _allow_fsdp),
        ("_check_and_init_precision", is_chosen, _choose_precision),
    ]:
        _wrap(connector, method, condition, ours)
    if cards.is_available():
        setattr(connector, "_choose_auto_accelerator", staticmethod(cards.device_type))  # noqa: B010
    package = module.__name__.removesuffix(".connector").partition(".trainer.")[0]
    ddp, fsdp = (sys.modules[f"{package}.strategies.{kind}"] for kind in ("ddp", "fsdp"))
    _adapt_strategies(ddp, fsdp, is_fabric)


def _in_cudas_place(self: Any, original: Callable[[Any], None]) -> None:
    self._accelerator_flag = cards.device_type()
    original(self)


def _choose_strategy(self: Any, original: Callable[[Any], Any]) -> Any:
    strategy = original(self)
    return strategy if isinstance(strategy, str) else type(strategy)(self._parallel_devices[0])


def _allow_fsdp(self: Any, original: Callable[[Any], None]) -> None:
    flag, self._accelerator_flag = self._accelerator_flag, "cuda"
    try:
        original(self)
    finally:
        self._accelerator_flag = flag


def _choose_precision(self: Any, original: Callable[[Any], Any]) -> Any:
    module, name = sys.modules[original.__module__], cards.device_type()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*GradScaler is enabled, but CUDA is not available")
        plugin = original(self)
    # Lightning's own report says only that it uses no GPU.
    module.rank_zero_info(f"{name.upper()} available: True, used: True")
    is_users = any(plugin is value for value in vars(self).values())
    if is_users or plugin.precision not in MIXED:
        return plugin
    if type(plugin) is module.MixedPrecision:
        return module.MixedPrecision(plugin.precision, name)
    if type(plugin) is module.FSDPPrecision:
        plugin.forward_context = functools.partial(torch.autocast, name, MIXED[plugin.precision])
        plugin.scaler = plugin.scaler and type(plugin.scaler)(name)
    return plugin


def _adapt_strategies(ddp: Any, fsdp: Any, is_fabric: bool) -> None:
    def is_ours(self: Any) -> bool:
        return self.root_device.type == cards.device_type()

    def register_hooks(self: Any, _: object) -> None:
        hook = self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper
        vars(ddp)["_register_ddp_comm_hook"](self.model, *hook)

    def backend(self: Any, _: object) -> str:
        default = torch.distributed.get_default_backend_for_device(self.root_device)
        return self._process_group_backend or default

    for strategy in (ddp.DDPStrategy, fsdp.FSDPStrategy):  # older releases would take Gloo
        _wrap(strategy, "_get_process_group_backend", is_ours, backend)
    # Given ids, it makes a CUDA stream. DDP needs none for a model that is on one card.
    ids = "_determine_ddp_device_ids" if is_fabric else "determine_ddp_device_ids"
    _wrap(ddp.DDPStrategy, ids, is_ours, lambda *_: None)
    if not is_fabric:
        _wrap(ddp.DDPStrategy, "_register_ddp_hooks", is_ours, register_hooks)


def _keep_random_state(module: ModuleType) -> None:
    """So that, as on CUDA, the sanity check's random numbers do not change the training's."""
    names = "_collect_rng_states", "_set_rng_states"
    collect, restore = (getattr(module, name) for name in names)

    def collect_all(include_cuda: bool = True) -> dict[str, Any]:
        states = random.get_rng_state_all() if include_cuda else []
        return {**collect(include_cuda), cards.device_type(): states}

    def restore_all(states: dict[str, Any]) -> None:
        restore(states)
        random.set_rng_state_all(states.get(cards.device_type(), []))

    imports.replace_everywhere(collect, collect_all, *names)
    imports.replace_everywhere(restore, restore_all, *names)
