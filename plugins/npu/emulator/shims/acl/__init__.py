"""CANN's Python interface, as far as vllm-ascend needs it."""

from acl import rt

__all__ = ["rt"]
