"""From a graph of ATen operators to an XLA program."""

import functools
import operator
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import torch
from torch.fx.node import map_arg

from devicehub.plugin import Declined

from .operators import OPERATORS, Call, cast
from .runtime import GOOD, dtype_of, statuses

#: XLA would otherwise leave out a rounding that the graph asks for.
EXACT = {"xla_allow_excess_precision": False}
#: For programs on so few elements that compiling is all that they cost.
QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
FEW = 4096


def cache_on_disk() -> None:
    """The cache holds machine code, so it must be in a folder that no one else can write to."""
    if jax.config.jax_compilation_cache_dir:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devicehub-jax")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
            raise PermissionError(f"others can write to {folder}")
    except OSError as error:
        warnings.warn(f"XLA's programs are not cached on disk: {error}", stacklevel=1)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def is_shared(node: torch.fx.Node) -> bool:
    return len(node.users) > 1 or (getattr(node.target, "is_view", 0) and is_shared(node.args[0]))


def evaluate(graph: torch.fx.Graph, status: jax.Array, *inputs: Any) -> list[jax.Array]:
    *nodes, output = graph.nodes
    values, faults = dict(zip(nodes, inputs, strict=False)), [status]
    for node in nodes[len(inputs) :]:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        out = node.meta["val"]
        if node.target is operator.getitem:
            result = args[0][args[1]]
        else:
            call = Call(out, faults, any(map(is_shared, node.all_input_nodes[:1])))
            result = OPERATORS[node.target.name()](call, *args, **kwargs)
        values[node] = cast(result, dtype_of(out.dtype)) if hasattr(out, "dtype") else result
    return [functools.reduce(operator.or_, faults), *map(values.__getitem__, output.args[0])]


def compile_graph(module: torch.fx.GraphModule) -> Callable[..., list[jax.Array]]:
    card, graph = module.meta["card"], module.graph
    place = jax.sharding.SingleDeviceSharding(jax.local_devices()[card])
    inputs = graph.find_nodes(op="placeholder", sort=True)
    examples = [
        jax.ShapeDtypeStruct(x.shape, dtype_of(x.dtype)) if torch.is_tensor(x) else x
        for x in (node.meta["val"] for node in inputs)
    ]
    tensors = filter(torch.is_tensor, (node.meta.get("val") for node in graph.nodes))
    options = EXACT | QUICKLY if max(map(torch.numel, tensors)) <= FEW else EXACT
    donated = [i for i, node in enumerate(inputs, 1) if node.meta.get("donated")]
    function = functools.partial(evaluate, graph)
    jitted = jax.jit(function, in_shardings=place, out_shardings=place, donate_argnums=donated)
    try:
        with jax.enable_x64(True):
            program = jitted.lower(GOOD, *examples).compile(options)
    except (TypeError, NotImplementedError) as error:  # as JAX refuses a dtype
        raise Declined(str(error).partition("\n")[0]) from error

    def run(*buffers: Any) -> list[jax.Array]:
        try:
            with jax.enable_x64(True):
                statuses[card], *results = program(statuses.get(card, GOOD), *buffers)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise torch.OutOfMemoryError(str(error)) from None
            raise
        return results

    return run
