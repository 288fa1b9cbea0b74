"""Compiled kernels for linear attention, which vllm-ascend imports whatever the model."""
