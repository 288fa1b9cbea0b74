"""Finds the line and the module behind each call, and behind each node of the backward pass."""

from __future__ import annotations

import array
import contextlib
import functools
import linecache
import os
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

import devicehub
from devicehub._torch import private
from devicehub.parity.calls.call import leaves
from devicehub.parity.report.findings import Line, Site

#: The backward pass finds its forward line in graphs of up to this many nodes.
REMEMBERED_NODES = 1 << 18

Place = tuple[str, int]

_PROGRAMS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "end_to_end", "programs.py")
_TORCH, _DEVICEHUB = (os.path.dirname(str(m.__file__)) + os.sep for m in (torch, devicehub))
_OPTIMIZERS = _TORCH + "optim" + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=4096)
def owner(file: str) -> str:
    """Whose code a file is: "user", "library", "optimizer", or "" for torch's and Python's."""
    if file.startswith(_OPTIMIZERS):
        return "optimizer"
    if file.startswith((_TORCH, _DEVICEHUB, "<frozen", "<eval_with_key>")):
        return ""
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return "library"
    return "" if file.startswith(_STANDARD_LIBRARY) else "user"


@functools.lru_cache(maxsize=1 << 14)
def _site(user: Place | None, library: Place | None, module: str, phase: str) -> Site:
    line, library_line = (
        Line(*place, linecache.getline(*place).strip()) if place else None
        for place in (user or library, user and library)
    )
    return Site(line, library_line, module, phase)


def traced_from(site: Site, place: Place | None) -> Site:
    """The site of a node in a compiled graph, where it is known."""
    return _site(place, None, site.module, site.phase) if place else site


def users_place() -> Place | None:
    """The innermost line of the user's own code that is running."""
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((place for place in places if owner(place[0]) == "user"), None)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[torch.nn.Module, str]] = []


class Locator:
    """``on_module(path, output)`` hears of each module that returns.

    ``origin`` stands for the frames above a program, which in a worker process are not the user's.
    """

    def __init__(
        self, on_module: Callable[[str, Any], None] | None = None, origin: Place | None = None
    ) -> None:
        self._on_module, self._origin = on_module, origin
        self._stack = _Stack()
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module]
        self._modules = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._latest = Site()
        self._next_node = private.get_sequence_nr()
        # A ring, so that memory is the same after any number of steps.
        self._numbers = array.array("q", [-1]) * REMEMBERED_NODES
        self._sites: list[Site] = [self._latest] * REMEMBERED_NODES
        self._recomputed: dict[int, tuple[int, Site]] = {}

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        with (
            module_hooks.register_module_forward_pre_hook(self._enter),
            module_hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def owners(self) -> dict[int, str]:
        """By ``id``, the name of the module that has each parameter."""
        modules = list(self._modules.items())
        return {id(p): self._names[key] for key, each in modules for p in each.parameters(False)}

    def resume(self) -> None:
        """The nodes that were made meanwhile belong to no call that is seen."""
        self._next_node = private.get_sequence_nr()
        self._stack.modules.clear()

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return  # It would break the graph.
        stack = self._stack.modules
        if self._modules.get(id(module)) is not module:
            root = f"{stack[-1][1]}." if stack else ""
            if len(self._names) > 2 * len(self._modules):
                self._names = {key: self._names[key] for key in self._modules}
            for name, inner in module.named_modules(prefix=root + type(module).__name__):
                self._modules[id(inner)], self._names[id(inner)] = inner, name
        stack.append((module, self._names[id(module)]))

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        stack = self._stack.modules
        if stack and stack[-1][0] is module:
            _, path = stack.pop()
            if self._on_module:
                self._on_module(path, output)

    def locate(self, args: Any) -> Site:
        """The site of the call that is being dispatched."""
        node = private.current_autograd_node()
        if node is None:
            site = self._from_stack()
            self._claim_new_nodes(site, args)
            self._recomputed.clear()
            self._latest = site
            return site
        task = private.current_graph_task_id()
        if torch.is_grad_enabled() and self._stack.modules:
            # Checkpointing runs the forward pass again, and then maybe its own backward pass.
            site = self._from_stack()
            self._recomputed.setdefault(private.get_sequence_nr() - 1, (task, site))
            return site
        number = private.sequence_nr(node)
        made_in, site = self._recomputed.get(number, (task, self._latest))
        if made_in == task:
            slot = number % REMEMBERED_NODES
            site = self._sites[slot] if self._numbers[slot] == number else self._latest
        return _backward(site)

    def _claim_new_nodes(self, site: Site, args: Any) -> None:
        """A node is made just before its operator runs; a write to a view adds more just after."""
        first, self._next_node = self._next_node, private.get_sequence_nr()
        if first >= self._next_node:
            return
        in_custom_function = not private.is_fwd_grad_enabled()
        makes_node = in_custom_function or (
            torch.is_grad_enabled() and any(getattr(a, "requires_grad", 0) for a in leaves(args))
        )
        for number in range(first, self._next_node):
            own = makes_node and number == self._next_node - 1
            self._numbers[number % REMEMBERED_NODES] = number
            self._sites[number % REMEMBERED_NODES] = site if own else self._latest

    def _from_stack(self) -> Site:
        user = library = None
        phase = "forward"
        frame: FrameType | None = sys._getframe(1)
        while frame and not user:
            code = frame.f_code
            whose = owner(code.co_filename)
            if whose == "optimizer":
                phase = "optimizer"
            elif self._origin and code.co_filename == _PROGRAMS:
                user = self._origin
            elif whose and code.co_name not in ("__torch_dispatch__", "__torch_function__"):
                place = (code.co_filename, frame.f_lineno or 0)
                if whose == "user":
                    user = place
                else:
                    library = library or place
            frame = frame.f_back
        stack = self._stack.modules
        return _site(user, library, stack[-1][1] if stack else "", phase)


@functools.lru_cache(maxsize=1 << 14)
def _backward(site: Site) -> Site:
    return replace(site, phase="backward")
