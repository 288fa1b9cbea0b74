"""Small programs for torch_npu's own names. ``name_cases.py FILE`` saves what each gives."""

import ctypes
import functools
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import torch
import torch_npu

CASES = {}
OPTIMIZERS = [
    ("Adadelta", {"weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("SGD", {"lr": 1e-4, "momentum": 0.9}),
    ("Lamb", {"lr": 0.1, "weight_decay": 0.1}),
    ("Lamb", {"lr": 0.1, "eps": 0.1, "adam": True}),
    ("AdamP", {"lr": 0.1, "weight_decay": 0.1, "delta": 0.5}),
    ("AdamP", {"lr": 0.1, "weight_decay": 0.1, "delta": 2.0, "nesterov": True}),
    ("BertAdam", {"lr": 0.1, "warmup": 0.3, "t_total": 6, "e": 0.1}),
    ("BertAdam", {"lr": 0.1, "t_total": 6, "schedule": "warmup_poly", "max_grad_norm": -1}),
    ("RMSpropTF", {"weight_decay": 0.1, "momentum": 0.5, "eps": 0.1}),
    ("RMSpropTF", {"weight_decay": 0.1, "decoupled_decay": True, "centered": True}),
    ("RMSpropTF", {"momentum": 0.5, "lr_in_momentum": False}),
]


def case(function):
    CASES[function.__name__] = function


def train(name, options):
    """One weight's scale does not matter, which AdamP looks for, and the learning rate falls."""
    torch.manual_seed(0)
    weights = [(8 * torch.randn(shape)).npu().requires_grad_() for shape in [(8, 4), (4, 8), (8,)]]
    optimizer = getattr(torch_npu.optim, f"NpuFused{name}")(weights, **options)
    for _ in range(4):
        optimizer.zero_grad()
        first, second, bias = weights
        x = torch.randn(5, 4).npu() @ torch.nn.functional.normalize(first).T
        ((x + bias) @ second.T).square().mean().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.8
    optimizer.zero_grad()
    return [each.detach().cpu() for weight in weights for each in (weight, weight.grad)]


for number, (name, options) in enumerate(OPTIMIZERS):
    CASES[f"{name}-{number}"] = functools.partial(train, name, options)


@case
def versions():
    from torch_npu.npu.utils import _is_gte_cann_version, get_cann_version

    asked = ["8.1.RC1", "8.3.T5", "8.5.0", "9.0.0", "9.1.0-beta.1", "9.1.0", "9.1.1", "10.0.0"]
    return [
        *(get_cann_version(module) for module in ("CANN", "RUNTIME", "nothing")),
        *map(_is_gte_cann_version, asked),
        torch_npu.utils.get_cann_version(),
        torch.npu.get_soc_version(),
        torch.npu.get_device_capability(),
    ]


@case
def dtypes():
    names = "int4 hifloat8 float8_e5m2 float8_e4m3fn float8_e8m0fnu float4_e2m1fn_x2"
    return [int(getattr(torch_npu, name)) for name in [*names.split(), "float4_e1m2fn_x2"]]


@case
def switches():
    npu, seen = torch.npu, []
    for on in (True, False):
        word = "enable" if on else "disable"
        npu.set_option({"ALLOW_MATMUL_HF32": word, "ACL_OP_COMPILER_CACHE_MODE": "disable"})
        npu.set_mm_bmm_format_nd(not on)
        npu.use_compatible_impl(on)
        with npu.aclnn.flags(allow_hf32=on), npu.sdp_kernel(enable_flash=on):
            seen += [npu.matmul.allow_hf32, npu.conv.allow_hf32, npu.flash_sdp_enabled()]
        seen += [npu.aclnn.allow_hf32, npu.flash_sdp_enabled(), npu.get_mm_bmm_format_nd()]
        seen += [npu.are_compatible_impl_enabled()]
    return seen


@case
def deterministic_region():
    seen = []

    def note(x):
        seen.append(torch.are_deterministic_algorithms_enabled())
        x = x * 2
        x.register_hook(lambda _: seen.append(torch.are_deterministic_algorithms_enabled()))
        return x * 2

    x = note(torch.ones(2).npu().requires_grad_())
    x = note(torch.npu.enable_deterministic_with_backward(x))
    note(torch.npu.disable_deterministic_with_backward(x)).sum().backward()
    return seen


@case
def overflow():
    from torch_npu.npu.utils import npu_check_overflow

    large = torch.full((3,), 40000.0).half().npu()
    return [npu_check_overflow(each) for each in (large, large * 2, large * 0 / 0, 1.0)]


@case
def scales():
    from torch_npu.npu.amp.grad_scaler import GradScaler

    seen = []
    for dynamic in (True, False):
        weight = torch.ones(2).npu().requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.25)
        scaler = GradScaler(init_scale=8.0, growth_interval=1, dynamic=dynamic)
        for _ in range(2):
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        seen += [scaler.get_scale(), weight.tolist(), scaler.state_dict()["dynamic"]]
    return seen


@case
def storage_sizes():
    torch.npu.config.allow_internal_format = True
    tensors = [torch.ones(5, 3).npu()[1:]] + [
        torch_npu.empty_with_format((17, 33), dtype=torch.half, device="npu", acl_format=format)
        for format in (2, 29)
    ]
    return [(torch_npu.get_storage_size(t), int(torch_npu.get_npu_format(t))) for t in tensors]


@case
def combined_tensors():
    utils = torch_npu.utils
    parts = [torch.arange(16.0).view(2, 8).npu(), torch.ones(8).npu()]
    combined = utils.npu_combine_tensors(parts)
    utils.get_part_combined_tensor(combined, 8, 9).mul_(10)
    valid = [utils.is_combined_tensor_valid(combined, each) for each in (parts, [parts[0] + 1])]
    return [*valid, *(each.tolist() for each in (combined, *parts))]


@case
def flops():
    counter, x = torch_npu.utils.FlopsCounter(), torch.ones(4, 4).npu()
    counter.start()
    for change in (counter.pause, counter.resume, lambda: None):
        x = x @ x
        change()
    counts = counter.get_flops()
    counter.stop()
    return counts, counter.get_flops()


@case
def saving_in_the_background():
    with tempfile.TemporaryDirectory() as folder:
        before = set(threading.enumerate())
        torch_npu.utils.save_async({"x": torch.arange(3).npu()}, str(file := Path(folder, "x.pt")))
        for thread in set(threading.enumerate()) - before:
            thread.join()
        return [(x.device.type, x.tolist()) for x in torch.load(file).values()]


@case
def the_runtime():
    runtime, stream, host = torch.npu.npurt(), ctypes.c_void_p(), torch.ones(8192)
    torch.npu.synchronize()
    page = -(-host.data_ptr() // 4096) * 4096
    return [
        runtime.npuHostRegister(page, 4096, 2),
        runtime.npuHostUnregister(page),
        runtime.npuHostUnregister(page) != 0,
        runtime.npuHostRegister(0, 4096, 2),
        runtime.npuStreamCreate(ctypes.addressof(stream)),
        runtime.npuStreamDestroy(stream.value),
        torch.npu.utilization("npu:0"),
    ]


def outcome(function):
    try:
        return function()
    except Exception:
        return traceback.format_exc()


if __name__ == "__main__":
    torch.save({name: outcome(function) for name, function in CASES.items()}, sys.argv[1])
