"""A kernel sees a call's outputs and arguments, and returns the function that runs such calls."""

import numpy as np
import torch

from devicehub.plugin import Declined, Kernel, Launch, Operand, Run


def array(launch: Launch, operand: Operand) -> np.ndarray:
    return np.ndarray(operand.shape, np.float32, *launch.memory(operand))


def require_float32(out: Operand) -> None:
    if out.dtype != torch.float32:
        raise Declined("it takes only float32")


def add(out: Operand, a: Operand, b: Operand, alpha: float) -> Run:
    require_float32(out)
    return lambda launch: np.add(array(launch, a), alpha * array(launch, b), out=array(launch, out))


def relu(out: Operand, a: Operand) -> Run:
    require_float32(out)
    return lambda launch: np.maximum(array(launch, a), 0, out=array(launch, out))


def mm(out: Operand, a: Operand, b: Operand) -> Run:
    require_float32(out)
    return lambda launch: np.matmul(array(launch, a), array(launch, b), out=array(launch, out))


KERNELS = [Kernel("aten::add.Tensor", add), Kernel("aten::relu", relu), Kernel("aten::mm", mm)]
