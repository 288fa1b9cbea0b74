"""devicehub's stand-in for torchair, the graph compiler that comes with Huawei's torch_npu.

It has what vllm-ascend uses: a backend that traces a graph, replaces the registered patterns in it,
and runs its operators one by one. The caller captures them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from devicehub_npu import names

__all__ = ["CompilerConfig", "get_npu_backend", "register_replacement"]
__getattr__ = names.getattr_for(__name__)

#: Tracing a pattern is slow, so it waits until a graph is compiled.
_untraced: list[dict[str, Any]] = []


@dataclasses.dataclass(slots=True)
class _GraphOptions:
    disable_reinplace_inplaceable_ops_pass: bool = False  # there is no such pass


@dataclasses.dataclass(slots=True)
class _DebugOptions:
    run_eagerly: bool = False
    aclgraph: _GraphOptions = dataclasses.field(default_factory=_GraphOptions)


@dataclasses.dataclass(slots=True)
class CompilerConfig:
    mode: str = "max-autotune"
    debug: _DebugOptions = dataclasses.field(default_factory=_DebugOptions)

    def __getattr__(self, name: str) -> Any:
        return names.getattr_for("torchair.CompilerConfig")(name)


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Sequence[Any],
    **options: Any,
) -> None:
    """The arguments are those of Inductor's function of this name."""
    _untraced.append(
        dict(search_fn=search_fn, replace_fn=replace_fn, example_inputs=example_inputs, **options)
    )


@functools.cache
def _patterns() -> Any:
    from torch._inductor.pattern_matcher import PatternMatcherPass

    return PatternMatcherPass()


def _replace_patterns(graph: torch.fx.GraphModule, _inputs: Any) -> Any:
    from torch._functorch.aot_autograd import make_boxed_func

    _patterns().apply(graph)
    graph.recompile()
    return make_boxed_func(graph.forward)


def _compile(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor import pattern_matcher

    while _untraced:
        pattern = {"trace_fn": pattern_matcher.fwd_only, **_untraced.pop(0)}
        pattern_matcher.register_replacement(**pattern, pass_dicts=_patterns())
    backend = aot_autograd(fw_compiler=_replace_patterns, keep_inference_input_mutations=True)
    return backend(graph, example_inputs)


def get_npu_backend(*, compiler_config: CompilerConfig | None = None) -> Callable[..., Any]:
    if not (compiler_config and compiler_config.debug.run_eagerly):
        raise NotImplementedError(
            "devicehub's stand-in for torchair only has debug.run_eagerly. To replay captured "
            'graphs, use torch.compile(mode="reduce-overhead") with its default backend.'
        )
    return _compile
