"""What ``torch.compile`` does with npu's graphs. docs/fusion.md lists the patterns.

A pattern that needs its own gradient is matched in Dynamo's graph, before autograd. All else is
done in the ATen graphs, where nothing is written in place.
"""

from __future__ import annotations

from torch import fx

from devicehub_npu.fusion import (
    attention,
    functional,
    gates,
    losses,
    norms,
    products,
    redundancy,
    rotary,
)
from devicehub_npu.fusion.program import Program, checkpointed_parts, mentions

#: Attention and products come first, since they make the casts of autocast visible to the others.
PATTERNS = (
    attention.fuse_built_in,
    attention.fuse_written_out,
    products.share_input_cast,
    norms.fuse_rms_norm,
    rotary.fuse_rotary,
    gates.fuse_gelu,
    gates.fuse_gate,
    losses.fuse_cross_entropy,
)
REWRITES = (
    redundancy.remove_repeated_work,
    norms.fuse_residuals,
    products.fold_additions,
    products.stack_products,
    products.group_products,
    redundancy.group_casts,
)


def fuse(module: fx.GraphModule) -> None:
    if mentions(module.graph, "dual_level"):
        return  # the fused operators would drop the derivatives of forward mode
    for part in (module, *checkpointed_parts(module)):
        program = Program(part)
        for pattern in PATTERNS:
            for node in part.graph.nodes:
                pattern(program, node)
        part.recompile()


def rewrite(module: fx.GraphModule) -> None:
    if functional.writes_only_at_end(module.graph):
        for step in REWRITES:
            step(module.graph)
