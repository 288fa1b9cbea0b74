"""For a plugin's ``fuse`` and ``rewrite``: what torch tells of a graph only under private names."""

from devicehub._torch.fx import (
    has_memory_budget,
    hints,
    is_plain,
    leaves,
    lies_in,
    memory_order,
    same,
    schemas,
    traced,
    value,
)

__all__ = [
    "has_memory_budget",
    "hints",
    "is_plain",
    "leaves",
    "lies_in",
    "memory_order",
    "same",
    "schemas",
    "traced",
    "value",
]
