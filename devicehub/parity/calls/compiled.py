"""Finds the node at fault in a graph that the plugin has compiled."""

from __future__ import annotations

import bisect
import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from devicehub._torch.compiling import programs
from devicehub.parity.calls.blame import StandardFor
from devicehub.parity.calls.call import Call, Effects, capture, observed
from devicehub.parity.calls.check import Finding, Standard, Uncheckable, check
from devicehub.parity.calls.devices import wait_for
from devicehub.parity.calls.graph_rounding import rounding_explains
from devicehub.parity.calls.sites import Place, owner
from devicehub.plugin import Declined
from devicehub.verdict import Verdict, judge
from devicehub.verdict.operators import Operator, describe, find
from devicehub.verdict.tensors import CPU

#: A difference in rounding before one of these can change its result by any amount.
JUMPS = {"aten::floor", "aten::ceil", "aten::round", "aten::trunc", "aten::fmod", "aten::sign"}
VALUES = ("value", "nan", "infinity")


@dataclass(frozen=True)
class WrongNode:
    node: fx.Node
    finding: Finding
    #: The node's own call, if it is wrong by itself.
    call: Call | None = None

    @property
    def op(self) -> str:
        return _operator(self.node).name

    @property
    def context(self) -> str:
        origin = self.node.meta.get("origin")
        whole = _operator(origin).name if origin and origin.op == "call_function" else self.op
        part = f" as a part of {whole}" if whole != self.op else ""
        return f"compiled{part}" + ("" if self.call else ", with the nodes before it but not alone")

    @property
    def place(self) -> Place | None:
        """The user's line that the node was traced from."""
        trace = getattr(self.node.meta.get("origin"), "stack_trace", None) or ""
        places = reversed(re.findall(r'File "(.+)", line (\d+)', trace))
        return next(((file, int(line)) for file, line in places if owner(file) == "user"), None)


def _operator(node: Any) -> Operator:
    return _operator(node.args[0]) if node.target is operator.getitem else describe(node.target)


class CompiledCall:
    def __init__(self, call: Call, device: torch.device, standard_for: StandardFor) -> None:
        self.call, self.device, self.standard_for = call, device, standard_for
        self.program = programs.find(call.args[1])
        self.graph = self.program.graph.graph
        self.nodes = [node for node in self.graph.nodes if node.op == "call_function"]

    @functools.cached_property
    def standard(self) -> Standard:
        """With the least precision that is declared for any operator in the graph."""
        operators = {each.name: each for each in map(_operator, self.nodes)}.values()
        bits = filter(None, (self.standard_for(each, self.device).bits for each in operators))
        whole = self.standard_for(self.call.operator, self.device)
        return replace(whole, bits=min(bits, default=whole.bits))

    def check(self, effects: Effects) -> Finding:
        """Holds the results to those of the program's own operators."""
        finding = check(self.call, effects, self.standard)
        if finding.verdict.kind in VALUES and finding.subject.startswith("result"):
            inputs = self.call.arguments([each.data for each in self.call.memories], CPU)[0][0]
            graphs = self.program.source, self.graph
            if rounding_explains(effects.results, *graphs, inputs, self.standard):
                return Finding(Verdict("rounding", error=finding.verdict.error))
        return finding

    def _inputs(self) -> list[Tensor]:
        return self.call.arguments(self.call.upload(self.device), self.device)[0][0]

    def wrong_alone(self) -> Iterator[WrongNode]:
        """Compiles and checks each node by itself, on what the nodes before it gave."""
        values = dict(zip(self.graph.find_nodes(op="placeholder"), self._inputs(), strict=True))
        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target is operator.getitem:
                values[node] = args[0][args[1]]
                continue
            kwargs = programs.on_device(node.target, kwargs, self.device)
            values[node], wrong = self._check_node(node, args, kwargs)
            yield from wrong

    def _check_node(self, node: Any, args: Any, kwargs: Any) -> tuple[Any, list[WrongNode]]:
        op = _operator(node)
        if node.target.is_view:  # whose result a check would take for its argument
            op = find(op.name.replace(op.family, f"{op.family}_copy")) or op
        call, live = capture(op, args, kwargs, self.device)
        try:
            result = _compiled(node.target, self.device, args, kwargs)
        except Declined:
            return op.overload(*args, **kwargs), []
        standard = self.standard_for(op, self.device)
        with contextlib.suppress(Uncheckable):
            finding = check(call, Effects.fetch(call, live, args, kwargs, result), standard)
            return result, [] if finding.verdict.ok else [WrongNode(node, finding, call)]
        return result, []

    def wrong_together(self) -> WrongNode | None:
        """A node that is wrong when the graph ends there, though no earlier value is wrong."""
        inputs, nodes = self._inputs(), [n for n in self.nodes if isinstance(n.meta["val"], Tensor)]
        position = {node: at for at, node in enumerate(nodes)}
        on_cpu = tuple(each.cpu() for each in inputs)

        @functools.cache
        def wrong_up_to(end: int) -> WrongNode | None:
            alive = [
                node
                for node in nodes[: end + 1]
                if any(position.get(user, len(nodes)) > end for user in node.users)
            ]
            part = _ending_in(self.graph, alive)
            function = functools.partial(programs.interpret, part)
            got = [each.cpu() for each in _compiled(function, self.device, inputs, {})]
            verdict = judge(got, function, on_cpu, **vars(self.standard))
            if verdict.ok or rounding_explains(got, part, part, on_cpu, self.standard):
                return None
            return WrongNode(alive[verdict.output], Finding(verdict, "result 0"))

        with contextlib.suppress(Declined):
            end = bisect.bisect_left(range(len(nodes)), True, key=lambda at: bool(wrong_up_to(at)))
            if end < len(nodes) and (wrong := wrong_up_to(end)):
                if _may_jump(wrong.node):
                    raise Uncheckable(f"rounding may decide the result of {wrong.op} in it")
                return wrong
        return None


def _may_jump(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    rounded = any(
        each.op != "placeholder" and each.meta["val"].is_floating_point()
        for each in source.all_input_nodes
    )
    return rounded and (_operator(node).family in JUMPS or not node.meta["val"].is_floating_point())


def _ending_in(graph: fx.Graph, results: list[fx.Node]) -> fx.Graph:
    part, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or node <= results[-1]:
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([copies[node] for node in results])
    return part


def _compiled(function: Callable[..., Any], device: torch.device, args: Any, kwargs: Any) -> Any:
    # It loads the bridge, which cannot be in one process with Huawei's torch_npu.
    from devicehub._torch.compiled_calls import run_compiled

    with observed():
        result = run_compiled(function, device, args, kwargs)
    wait_for(device)
    return result
