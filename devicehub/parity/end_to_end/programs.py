"""The two things that can be run end to end: a function with its arguments, and a script."""

from __future__ import annotations

import contextlib
import copy
import os
import random
import runpy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from devicehub._torch.compiling import backend
from devicehub._torch.private import pytree
from devicehub.parity.calls.sites import users_place
from devicehub.parity.report import Report
from devicehub.parity.run_log import RunLog, Stop
from devicehub.parity.watching import watch
from devicehub.verdict.snapshot import mirror
from devicehub.verdict.tensors import tensors_in


def _random_states() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), numpy.random.get_state()


def _restore(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    numpy.random.set_state(states[2])


class Program:
    """Every run of a program starts with the same random numbers on the host."""

    #: What a script raised. Its calls up to then are still reported.
    failure: BaseException | None = None

    def __init__(self) -> None:
        self._states = _random_states()
        self.origin = users_place()

    def run(
        self, device: torch.device | None, options: Mapping[str, Any], log: RunLog | None
    ) -> Report:
        """A baseline on the CPU is not checked, unless it is to be recorded, nor is a noisy run."""
        baseline = device is not None and device.type == "cpu" and not options.get("record")
        unchecked = baseline or (log is not None and log.noise is not None)
        work = self.prepare(device)
        _restore(self._states)
        with watch(device, log=log, checking=not unchecked, **options) as report:
            results: Mapping[str, Any] = {}
            with contextlib.suppress(Stop):
                results = work()
        if log:
            log.note_results("", results)
        return report

    def prepare(self, device: torch.device | None) -> Callable[[], Mapping[str, Any]]:
        raise NotImplementedError


class FunctionProgram(Program):
    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], backward: bool
    ) -> None:
        super().__init__()
        self._call, self._backward = (function, args, kwargs), backward
        self._settings = torch.is_grad_enabled(), torch.get_default_dtype()

    def run_compiled(
        self, device: torch.device, compiling: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], Report]:
        """Only a plugin's own compiler is watched: watching would turn any other off."""
        work = self.prepare(device, compiling)
        _restore(self._states)
        if not backend.compiler.compile:
            return work(), Report()
        with watch(device, **options) as report:
            return work(), report

    def prepare(
        self, device: torch.device | None, compiling: Mapping[str, Any] | None = None
    ) -> Callable[[], Mapping[str, Any]]:
        assert device is not None
        function, args, kwargs = self._call
        owner = getattr(function, "__self__", None)
        modules = {
            id(leaf): leaf
            for leaf in pytree.tree_leaves((function, owner, args, kwargs))
            if isinstance(leaf, torch.nn.Module)
        }
        # Copied together, modules go on sharing their parameters.
        copies = {key: module.to(device) for key, module in copy.deepcopy(modules).items()}
        function, args, kwargs = pytree.tree_map(
            lambda leaf: _moved(leaf, copies, device), mirror(self._call, device)
        )
        if id(owner) in copies:
            function = getattr(copies[id(owner)], function.__name__)
        torch.set_default_dtype(self._settings[1])
        if compiling is not None:
            function = torch.compile(function, **compiling)

        def work() -> Mapping[str, Any]:
            with torch.set_grad_enabled(self._settings[0] or self._backward):
                result = function(*args, **kwargs)
            if not self._backward:
                return {"result": result}
            _run_backward(result)
            parameters = [p for module in copies.values() for p in module.named_parameters()]
            inputs = enumerate(tensors_in((args, kwargs)))
            gradients = {name: tensor.grad for name, tensor in (*parameters, *inputs)}
            return {"result": result, "gradient": gradients}

        return work


def _moved(leaf: Any, copies: Mapping[int, torch.nn.Module], device: torch.device) -> Any:
    if isinstance(leaf, Mapping):  # Such as a tokenizer's batch, which pytree does not look into.
        return mirror(dict(leaf), device)
    return copies.get(id(leaf), leaf)


def _run_backward(result: Any) -> None:
    """From the first scalar, which is taken for the loss, or else from every output."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if not outputs:
        raise ValueError("backward=True, but no result requires a gradient.")
    outputs = [tensor for tensor in outputs if tensor.dim() == 0][:1] or outputs
    draw = torch.Generator().manual_seed(0)
    gradients = [
        torch.randn(t.shape, generator=draw, device="cpu").to(t.dtype).to(t.device)
        if t.dim()
        else None
        for t in outputs
    ]
    torch.autograd.backward(outputs, gradients)


class ScriptProgram(Program):
    """Its results are its global tensors and modules."""

    def __init__(self, argv: list[str], is_module: bool) -> None:
        super().__init__()
        self._argv, self._is_module = argv, is_module
        self.origin = (argv[0], 0)

    def prepare(self, device: torch.device | None) -> Callable[[], Mapping[str, Any]]:
        target = self._argv[0]
        sys.argv = list(self._argv)
        folder = os.getcwd() if self._is_module else os.path.dirname(os.path.realpath(target))
        sys.path.insert(0, folder)

        def work() -> Mapping[str, Any]:
            try:
                if self._is_module:
                    names = runpy.run_module(target, run_name="__main__", alter_sys=True)
                else:
                    names = runpy.run_path(os.path.abspath(target), run_name="__main__")
            except SystemExit as stop:
                self.failure = stop if stop.code else None
                return {}
            except (Exception, KeyboardInterrupt) as error:
                self.failure = error
                return {}
            # A bare float is as likely to be a time as a loss.
            kinds = torch.Tensor | torch.nn.Module
            return {name: value for name, value in names.items() if isinstance(value, kinds)}

        return work
