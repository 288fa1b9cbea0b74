"""An operator's schema and traits, as far as they say whether and how a call can be checked."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from devicehub import registry
from devicehub._torch import private
from devicehub.verdict import traits

#: Arguments that switch a random operator's randomness off when they are zero.
RANDOMNESS = ("dropout_p", "dropout", "train", "training")


def definition(name: str) -> Callable[..., Any] | None:
    """What the plugin of the operator's namespace gives for it, in ``devicehub_definitions``."""
    plugin = name.partition("::")[0]
    hooks = registry.load(plugin) if plugin in registry.installed() else None
    return ((hooks and hooks.devicehub_definitions()) or {}).get(name)


class Operator:
    def __init__(self, overload: private.OpOverload) -> None:
        schema = private.schema(overload)
        self.overload = overload
        self.name: str = overload.name()
        self.family: str = schema.name
        self.builtin = overload.namespace == "aten"
        self.parameters = [argument.name for argument in schema.arguments]
        self._defaults = {a.name: a.default_value for a in schema.arguments}

        self.written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        self.has_out = any(a.is_out for a in schema.arguments)
        if "batch_norm" in self.family and "backward" not in self.family:
            self.written |= {"running_mean", "running_var"}  # The schema does not say so.
        returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.computes = bool(
            (returns_tensors or self.written or self.family in traits.RETURNS_A_NUMBER)
            and not (overload.is_view or torch.Tag.inplace_view in overload.tags)
            and self.name not in traits.NO_VALUES
        )
        self.collective = self.name in traits.COLLECTIVE
        #: TorchScript's own operators, among them some that touch files, are not.
        self.dispatched = private.dispatch_has_kernel(self.name)
        self.composite = self.has_kernel("CompositeImplicitAutograd")
        self.pointwise = torch.Tag.pointwise in overload.tags or self.name in traits.POINTWISE
        self.portable = None if self.has_out else traits.PORTABLE_FORM.get(self.name)
        #: The CPU computes afresh what the forward call saved, where the device has to trust it.
        self.trusts_forward = self.name in traits.TRUSTS_FORWARD and not self.has_out
        self.public_results: int | None = traits.PUBLIC_RESULTS.get(self.name)
        self._seeded = torch.Tag.nondeterministic_seeded in overload.tags

    @functools.cache  # noqa: B019 - operators live as long as the process.
    def has_kernel(self, key: str) -> bool:
        return self.dispatched and (private.dispatch_has_kernel_for_dispatch_key(self.name, key))

    @functools.cached_property
    def definition(self) -> Callable[..., Any] | None:
        """For another package's operator that has no CPU kernel, a plugin may supply one."""
        return None if self.builtin or self.has_kernel("CPU") else definition(self.family)

    @functools.cached_property
    def composite_key(self) -> str | None:
        """Where torch has the operator written in others, if it has."""
        kinds = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
        return next(filter(self.has_kernel, (f"Composite{kind}" for kind in kinds)), None)

    @functools.cached_property
    def is_composed(self) -> bool:
        """Whether torch computes it from other operators even on the CPU."""
        forms = (self, *self.out_forms())
        return bool(self.composite_key) and not any(form.has_kernel("CPU") for form in forms)

    def run_composite(self, args: Any, kwargs: Mapping[str, Any]) -> Any:
        key = getattr(torch.DispatchKey, str(self.composite_key))
        return private.op_dk(self.overload, key, *args, **kwargs)

    def out_forms(self) -> list[Operator]:
        schemas = private.jit_get_schemas_for_operator(self.family.removesuffix("_"))
        forms = (find(f"{schema.name}.{schema.overload_name or 'default'}") for schema in schemas)
        return [form for form in forms if form and form.has_out]

    def named(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}

    def writes(self, argument: str) -> bool:
        """Whether the operator may write to ``"self"``, or to ``"tensors[2]"``."""
        return argument.partition("[")[0] in self.written

    def is_random(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        """Whether the result is random; attention's backward replays its dropout."""
        if not self._seeded and "dropout_p" not in self._defaults:
            return False
        named = self.named(args, kwargs)
        if named.get("keep_prob") == 1:
            return False
        return all(named[name] is None or named[name] for name in RANDOMNESS if name in named)

    def longest_sum(self, named: Mapping[str, Any]) -> int | None:
        """How many terms are behind one element, where the judge would guess badly."""
        if self.pointwise:
            return 1
        if self.name in traits.SUMS_AROUND_CHANNELS:
            tensors = [t for t in named.values() if isinstance(t, torch.Tensor) and t.dim() > 1]
            return max((t.numel() // max(t.shape[1], 1) for t in tensors), default=None)
        return None

    def unwanted_results(self, named: Mapping[str, Any], results: list[Any]) -> set[int]:
        """Results that were not asked for, or that a device keeps in a form of its own."""
        mask = named.get("output_mask") or named.get("grad_input_mask") or ()
        if self.family == "aten::matmul_backward":
            mask = named["mask"]
        unwanted = {position for position, wanted in enumerate(mask) if not wanted}
        if self.family.startswith("aten::nll_loss") and named["reduction"] == 0:
            unwanted.add(1)
        if "max_pool" in self.family and len(results) == 2 and results[1].dtype.itemsize == 1:
            unwanted.add(1)  # A bit mask in place of indices.
        if "unique" in self.family:
            extras = enumerate(("return_inverse", "return_counts"), 1)
            unwanted |= {position for position, flag in extras if not named.get(flag)}
        return unwanted


describe = functools.cache(Operator)


def find(name: str) -> Operator | None:
    """The operator called ``"aten::add.Tensor"``, if this process has it."""
    if not (match := re.fullmatch(r"(\w+)::(\w+)(?:\.(\w+))?", name, re.ASCII)):
        return None
    found: Any = torch.ops
    for part in (match[1], match[2], match[3] or "default"):
        found = getattr(found, part, None)
    return describe(found) if isinstance(found, private.OpOverload) else None
