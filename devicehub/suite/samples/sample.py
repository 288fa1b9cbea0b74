"""What the suite tests: subjects, and the calls that stand for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from devicehub._torch.private import pytree
from devicehub.verdict.snapshot import Memory, View, take_apart
from devicehub.verdict.tensors import is_plain

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class Sample:
    """``function(*args, **kwargs)``, on the CPU. On a device, "cpu" among them means the device."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: Positions among the leaves of tensors that stay on the CPU.
    host: frozenset[int] = frozenset()
    #: The plugin's format to put the tensors in.
    format: int | None = None
    #: The card to put them on, while card 0 stays the current one.
    card: int = 0
    #: Calls of the same shapes to run first, on which the result and the route must not depend.
    earlier: tuple[Sample, ...] = ()
    #: Whether to make it first on nearly the same values in the same memory.
    updated: bool = False
    #: How often to make it again, since a kernel may go wrong only at some later call.
    repeats: int = 0
    #: Whether the plugin's compiler is to compute each of its operators.
    compiled: bool = False
    #: Tells the judge where ties may fall either way.
    name: str = ""
    #: Whether the device must refuse the call if the CPU does. If not, there is nothing to test.
    refusal_binds: bool = True
    #: Whether the first argument is also an operand of broadcasting, so cannot be written to.
    broadcasts_input: bool = False
    #: Makes the result, once on the CPU, into something that has only one right value.
    settle: Callable[[Any], Any] = lambda result: result
    #: Makes the result into something with a unique gradient.
    differentiable: Callable[[Any], Any] = lambda result: result

    @functools.cached_property
    def _flat(self) -> tuple[list[Any], pytree.TreeSpec]:
        return pytree.tree_flatten((self.args, self.kwargs))

    @property
    def leaves(self) -> list[Any]:
        return self._flat[0]

    @functools.cached_property
    def operands(self) -> dict[int, torch.Tensor]:
        """The dense tensors that go to the device, by position among the leaves."""
        return {
            position: leaf
            for position, leaf in enumerate(self.leaves)
            if isinstance(leaf, torch.Tensor)
            and is_plain(leaf)
            and leaf.is_cpu
            and position not in self.host
        }

    @functools.cached_property
    def snapshot(self) -> tuple[list[Memory], dict[int, View]]:
        """The operands' memories, and each operand's view by its position among the leaves."""
        memories, views = take_apart(self.operands.values())
        return memories, {position: views[id(t)] for position, t in self.operands.items()}

    @property
    def first(self) -> torch.Tensor | None:
        return next(iter(self.operands.values()), None)

    def arguments(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(leaves, self._flat[1])

    def run(self, leaves: Iterable[Any]) -> Any:
        args, kwargs = self.arguments(leaves)
        return self.function(*args, **kwargs)

    def with_operands(
        self, change: Callable[[torch.Tensor], torch.Tensor | None], **fields: Any
    ) -> Sample | None:
        """Replace each operand for which ``change`` gives a tensor; None if there is none."""
        distinct = {id(tensor): tensor for tensor in self.operands.values()}
        changed = {key: new for key, old in distinct.items() if (new := change(old)) is not None}
        if not changed:
            return None
        args, kwargs = self.arguments(changed.get(id(leaf), leaf) for leaf in self.leaves)
        return replace(self, args=args, kwargs=kwargs, **fields)


@dataclass(frozen=True)
class Subject:
    """An operator or a module, with the samples that it is tested on."""

    name: str
    #: "opinfo", "module" or "extra".
    source: str
    #: From a dtype, and whether the inputs are to require gradients.
    samples: Callable[[torch.dtype, bool], Iterable[Sample]]
    dtypes: Collection[torch.dtype]
    backward_dtypes: Collection[torch.dtype] = ()
    errors: Callable[[], Iterable[Sample]] = tuple
    in_place: Callable[..., Any] | None = None
    has_out: bool = False
    #: How many operands it has if it works element by element, and otherwise 0.
    elementwise: int = 0
    #: False if the result is uninitialised memory.
    has_values: bool = True
    #: Whether its samples hold only as they are: no CPU kernel would refuse a changed one.
    fixed: bool = False
    #: Whether even a quick run tries all its samples unchanged, forward and backward.
    thorough: bool = False
    #: Other names that ``--op`` finds it by.
    aliases: Collection[str] = ()
