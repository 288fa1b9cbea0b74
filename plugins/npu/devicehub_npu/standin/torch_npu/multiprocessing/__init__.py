"""Tensors and events for other processes."""

from . import reductions

__all__ = ["reductions"]
