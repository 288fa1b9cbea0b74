"""Functions and modules whose forward and backward passes are replayed as graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from devicehub._torch.device_module import amp, graphs

__all__ = ["make_graphed_callables"]


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: graphs.Pool | None = None,
) -> Any:
    """As ``torch.cuda``'s. Several callables share memory, and must be called in their order."""
    if not isinstance(callables, tuple):
        options = num_warmup_iters, allow_unused_input, pool
        return make_graphed_callables((callables,), (sample_args,), *options)[0]
    if amp.is_autocast_enabled() and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables does not support the autocast caching: the graphs would keep "
            "the weights' first values. Pass cache_enabled=False to autocast."
        )
    pool = pool or graphs.graph_pool_handle()
    pairs = zip(callables, sample_args, strict=True)
    graphed = [_Graphed(function, samples, allow_unused_input) for function, samples in pairs]
    for each in graphed:
        each.warm_up(num_warmup_iters)
    for each in graphed:
        each.capture_forward(pool)
    for each in reversed(graphed):
        each.capture_backward(pool)
    return tuple(each.in_place_of_function() for each in graphed)


class _Graphed:
    def __init__(self, function: Any, samples: tuple[Any, ...], allow_unused: bool) -> None:
        self.function, self.samples, self.allow_unused = function, samples, allow_unused
        self.module = function if isinstance(function, nn.Module) else nn.Module()
        self.inputs, self.parameters = tree_leaves(samples), list(self.module.parameters())
        if not all(isinstance(each, Tensor) for each in self.inputs):
            raise TypeError("The sample_args of make_graphed_callables must contain only tensors.")
        module = self.module
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            raise ValueError("Register the module's hooks after make_graphed_callables.")
        if any(buffer.requires_grad for buffer in module.buffers()):
            raise ValueError("The buffers of a graphed module must not require gradients.")
        self.forward, self.backward = graphs.Graph(), graphs.Graph()
        self.replays = 0

    def _gradients(self, outputs: list[Tensor], grads: list[Tensor]) -> list[Tensor | None]:
        """Of every input and parameter, from those of the outputs that have one."""
        sources = [*self.inputs, *self.parameters]
        wanted = [each for each in sources if each.requires_grad]
        found = iter(torch.autograd.grad(outputs, wanted, grads, allow_unused=self.allow_unused))
        return [next(found) if each.requires_grad else None for each in sources]

    def warm_up(self, rounds: int) -> None:
        before = [buffer.clone() for buffer in self.module.buffers()]
        for _ in range(rounds):
            if outputs := [x for x in tree_leaves(self.function(*self.samples)) if x.requires_grad]:
                self._gradients(outputs, list(map(torch.zeros_like, outputs)))
        for buffer, value in zip(self.module.buffers(), before, strict=False):
            buffer.copy_(value)  # such as a batch norm's statistics

    def capture_forward(self, pool: graphs.Pool) -> None:
        with graphs.graph(self.forward, pool):
            self.outputs, self.structure = tree_flatten(self.function(*self.samples))

    def capture_backward(self, pool: graphs.Pool) -> None:
        self.output_grads = {
            i: torch.empty_like(x) for i, x in enumerate(self.outputs) if x.requires_grad
        }
        if self.output_grads:
            outputs = [self.outputs[i] for i in self.output_grads]
            with graphs.graph(self.backward, pool):
                self.input_grads = self._gradients(outputs, list(self.output_grads.values()))
        # Their history would tie the parameters' gradients to the stream of the capture.
        self.outputs = [each.detach() for each in self.outputs]

    def in_place_of_function(self) -> Callable[..., Any]:
        if self.function is not self.module:
            return self
        module, training, eager = self.module, self.module.training, self.module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (self if module.training == training else eager)(*args, **kwargs)

        module.forward = forward
        return module

    def __call__(self, *args: Any) -> Any:
        inputs = tree_leaves(args)
        if _kinds(inputs) != _kinds(self.inputs):
            raise ValueError(f"It was graphed for {_kinds(self.inputs)}, not {_kinds(inputs)}.")
        if any(x.requires_grad > y.requires_grad for x, y in zip(inputs, self.inputs, strict=True)):
            raise ValueError("An argument requires a gradient, and its sample did not.")
        return tree_unflatten(_Replay.apply(self, *inputs, *self.parameters), self.structure)


def _kinds(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    return [(tuple(each.shape), each.dtype) for each in tensors]


def _fill(fixed: Tensor, given: Tensor) -> None:
    if (fixed.data_ptr(), fixed.stride()) != (given.data_ptr(), given.stride()):
        fixed.copy_(given)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *inputs: Tensor) -> tuple[Tensor, ...]:
        for fixed, given in zip(graphed.inputs, inputs, strict=False):
            _fill(fixed, given)
        graphed.forward.replay()
        graphed.replays += 1
        ctx.graphed, ctx.replay = graphed, graphed.replays
        outputs = tuple(each.detach() for each in graphed.outputs)
        ctx.mark_non_differentiable(
            *(each for i, each in enumerate(outputs) if i not in graphed.output_grads)
        )
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        graphed = ctx.graphed
        if ctx.replay != graphed.replays:
            raise RuntimeError(
                "A graphed callable has one backward pass, for its latest call: whatever ran since "
                "has overwritten the values that this one needs."
            )
        for i, fixed in graphed.output_grads.items():
            _fill(fixed, grads[i])
        graphed.backward.replay()
        graphed.replays += 1
        # Autograd copies a gradient that is held elsewhere too, so the next replay spares it.
        return None, *graphed.input_grads
