"""Helpers for tests written against torch_npu, with its names, arguments and tolerances."""
