"""torch_npu's optimizers: torch's own where it has them, and the others one parameter at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from devicehub_npu import names
from torch import Tensor

__all__ = [
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamP",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedOptimizerBase",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
]
__getattr__ = names.getattr_for(__name__)
Values = dict[str, Any]


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type).float()


class NpuFusedAdamW(torch.optim.AdamW, NpuFusedOptimizerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, fused=True)


class NpuFusedAdam(torch.optim.Adam, NpuFusedOptimizerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, fused=True)


class NpuFusedSGD(torch.optim.SGD, NpuFusedOptimizerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, fused=True)


class NpuFusedAdadelta(torch.optim.Adadelta, NpuFusedOptimizerBase):
    pass


class NpuFusedRMSprop(torch.optim.RMSprop, NpuFusedOptimizerBase):
    pass


class _ByParameter(NpuFusedOptimizerBase):
    def gradients(self, group: Values) -> list[Tensor]:
        """Those of the group's parameters that have one, as the update is to see them."""
        return [parameter.grad for parameter in group["params"] if parameter.grad is not None]

    def update(self, weight: Tensor, grad: Tensor, state: Values, group: Values) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [parameter for parameter in group["params"] if parameter.grad is not None]
            for weight, grad in zip(weights, self.gradients(group), strict=True):
                state = self.state[weight]
                state["step"] = state.get("step", 0) + 1
                self.update(weight, grad, state, group)
        return loss


def _buffer(state: Values, name: str, like: Tensor, start: float = 0) -> Tensor:
    if name not in state:
        state[name] = torch.full_like(like, start)
    return state[name]


def _moments(state: Values, grad: Tensor, betas: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Advances Adam's averages, and gives the first and the root of the second."""
    first = _buffer(state, "exp_avg", grad).lerp_(grad, 1 - betas[0])
    second = _buffer(state, "exp_avg_sq", grad).mul_(betas[1])
    return first, second.addcmul_(grad, grad, value=1 - betas[1]).sqrt()


class NpuFusedLamb(_ByParameter):
    """LAMB (You and others, 2019), with no correction of the averages' bias."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))
        self.adam, self.use_global_grad_norm = adam, use_global_grad_norm

    def gradients(self, group: Values) -> list[Tensor]:
        given = super().gradients
        if not self.use_global_grad_norm:
            return given(group)
        norm = torch.nn.utils.get_total_norm([g for each in self.param_groups for g in given(each)])
        return [grad / norm.clamp(min=1) for grad in given(group)]

    def update(self, weight: Tensor, grad: Tensor, state: Values, group: Values) -> None:
        mean, deviation = _moments(state, grad, group["betas"])
        change = (mean / (deviation + group["eps"])).add_(weight, alpha=group["weight_decay"])
        if not self.adam:
            size, length = weight.norm(dtype=torch.float32), change.norm(dtype=torch.float32)
            change *= (size.clamp(max=10) / length).where((size > 0) & (length > 0), 1)
        weight.sub_(change, alpha=group["lr"])


class NpuFusedAdamP(_ByParameter):
    """AdamP (Heo and others, 2021): a weight whose scale does not matter moves only sideways."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        adam = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(adam, delta=delta, wd_ratio=wd_ratio, nesterov=nesterov))

    def update(self, weight: Tensor, grad: Tensor, state: Values, group: Values) -> None:
        (beta1, beta2), eps, decay = group["betas"], group["eps"], group["weight_decay"]
        mean, deviation = _moments(state, grad, (beta1, beta2))
        mean = grad.lerp(mean, beta1) if group["nesterov"] else mean
        change = mean / (deviation / math.sqrt(1 - beta2 ** state["step"]) + eps)
        for rows in (len(weight), 1) if weight.dim() > 1 else ():
            w, g, c = (each.reshape(rows, -1) for each in (weight, grad, change))
            unit = w / (w.norm(dim=1, keepdim=True) + eps)
            cosines = (unit * g).sum(1).abs() / (g.norm(dim=1) + eps)
            if cosines.max() < group["delta"] / math.sqrt(w.shape[1]):
                change = (c - unit * (unit * c).sum(1, keepdim=True)).view(weight.shape)
                decay *= group["wd_ratio"]
                break
        weight.mul_(1 - group["lr"] * decay)
        weight.sub_(change, alpha=group["lr"] / (1 - beta1 ** state["step"]))


#: The share of the learning rate after the warm-up, by the share of the steps that are done.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda done, warmup: 1.0,
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_linear": lambda done, warmup: max(1 - done, 0) / (1 - warmup),
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0)),
}


class NpuFusedBertAdam(_ByParameter):
    """BERT's Adam: no correction of the averages' bias, with clipping and a schedule built in."""

    def __init__(
        self,
        params: Any,
        lr: float,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        if schedule not in _SCHEDULES:
            raise ValueError(f"{schedule!r} is not one of the schedules {', '.join(_SCHEDULES)}.")
        adam = dict(lr=lr, b1=b1, b2=b2, e=e, weight_decay=weight_decay)
        timing = dict(warmup=warmup, t_total=t_total, schedule=schedule)
        super().__init__(params, dict(adam, **timing, max_grad_norm=max_grad_norm))

    def gradients(self, group: Values) -> list[Tensor]:
        if group["max_grad_norm"] > 0:
            torch.nn.utils.clip_grad_norm_(group["params"], group["max_grad_norm"])
        return super().gradients(group)

    def update(self, weight: Tensor, grad: Tensor, state: Values, group: Values) -> None:
        mean, deviation = _moments(state, grad, (group["b1"], group["b2"]))
        change = (mean / (deviation + group["e"])).add_(weight, alpha=group["weight_decay"])
        rate, warmup = group["lr"], group["warmup"]
        if group["t_total"] != -1:
            done = (state["step"] - 1) / group["t_total"]
            rate *= done / warmup if done < warmup else _SCHEDULES[group["schedule"]](done, warmup)
        weight.sub_(change, alpha=rate)


class NpuFusedRMSpropTF(_ByParameter):
    """TensorFlow's RMSprop: the average starts at one, and ``eps`` is under the root."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        usual = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
        own = dict(decoupled_decay=decoupled_decay, lr_in_momentum=lr_in_momentum)
        super().__init__(params, dict(usual, **own, centered=centered))

    def update(self, weight: Tensor, grad: Tensor, state: Values, group: Values) -> None:
        if group["decoupled_decay"]:
            weight.mul_(1 - group["weight_decay"])
        else:
            grad = grad.add(weight, alpha=group["weight_decay"])
        share, rate = 1 - group["alpha"], group["lr"]
        variance = _buffer(state, "square_avg", grad, 1).lerp_(grad.square(), share)
        if group["centered"]:
            variance = variance - _buffer(state, "grad_avg", grad).lerp_(grad, share).square()
        change = grad / (variance + group["eps"]).sqrt()
        if group["momentum"] > 0:
            inside, rate = (rate, 1) if group["lr_in_momentum"] else (1, rate)
            velocity = _buffer(state, "momentum_buffer", grad).mul_(group["momentum"])
            change = velocity.add_(change, alpha=inside)
        weight.sub_(change, alpha=rate)
