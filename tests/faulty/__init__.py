"""Deliberately faulty plugins. Each is cpu_ref with one fault, and is named after the fault.

In ``environment()`` they are all installed: ``devicehub.use("ignored_stride")``. Their hooks import
torch, but this package does not. ``faulty.model`` is a small network that shows the faults.
"""

import atexit
import functools
import importlib
import shutil
import tempfile
import types
from dataclasses import dataclass

import devicehub_cpu_ref
import processes

from devicehub.plugin import Storage, TorchCpuKernels, hookimpl


@dataclass(frozen=True)
class Fault:
    #: The operator whose kernel is wrong; None for a fault of the runtime.
    op: str | None
    #: The suite's subject that is to catch it, and the check and kind of failure, as patterns.
    subject: str
    check: str
    kind: str
    #: Keywords of ``faulty.model.example`` under which the network goes wrong; None if it cannot.
    example: dict | None


ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
FAULTS = {
    "ignored_stride": Fault("aten::elu", "nn.functional.elu", "strided", "value", {}),
    "ignored_offset": Fault("aten::tanh", "tanh", "offset", "value", {}),
    "ignored_broadcast": Fault("aten::maximum", "maximum", "broadcast", "value", {}),
    "ignored_channels_last": Fault(
        "aten::convolution", "nn.functional.conv2d", "channels-last", "value", {}
    ),
    "ignored_alpha": Fault("aten::sub.Tensor", "sub", "forward", "value", {}),
    "ignored_format": Fault("aten::erf", "erf", "format-*", "value", None),
    "lost_strided_write": Fault("aten::addcdiv", "addcdiv", "in-place-strided", "value", {}),
    "overrun": Fault("aten::sigmoid", "sigmoid", "out", "overrun", {}),
    "clobbered_input": Fault("aten::_log_softmax", "log_softmax", "forward", "value", {}),
    "half_accumulation": Fault("aten::mm", "matmul.long", "forward", "value", {"dtype": "float16"}),
    "truncated_mantissa": Fault("aten::addmm", "addmm", "forward", "value", {}),
    "narrowed_double": Fault("aten::exp", "exp", "forward", "value", {"dtype": "float64"}),
    "narrowed_integers": Fault("aten::cumsum", "cumsum", "scaled", "value", None),
    "swallowed_nan": Fault("aten::relu", "nn.functional.relu", "extremes", "nan", {"nan": True}),
    "unstable_softmax": Fault("aten::_softmax", "softmax", "scaled", "nan", {"sharpness": 1e3}),
    "row_limit": Fault("aten::silu", "nn.functional.silu", "large", "value", {"side": 184}),
    "unbiased_variance": Fault(
        "aten::native_layer_norm", "nn.functional.layer_norm", "forward", "value", {}
    ),
    "lost_causal_flag": Fault(ATTENTION, "attention.masks", "*", "value", {}),
    "ignored_broadcast_mask": Fault(ATTENTION, "attention.masks", "*", "value", {}),
    "wrong_gradient": Fault("aten::gelu_backward", "nn.functional.gelu", "backward", "value", {}),
    "accepted_bad_index": Fault("aten::gather", "gather", "error", "accepted", None),
    "stuck_generator": Fault("aten::uniform_", "uniform", "forward", "not-random", None),
    "skewed_normal": Fault("aten::normal_", "runtime.generator", "contract", "contract", None),
    "crash": Fault("aten::cos", "cos", "extremes", "crash", None),
    "hang": Fault("aten::sin", "sin", "extremes", "hang", None),
    "missing_stream_wait": Fault(None, "runtime.streams", "contract", "contract", None),
    "early_download": Fault(None, "runtime.copies", "contract", "contract", None),
    "hasty_upload": Fault(None, "runtime.copies", "contract", "contract", None),
}
#: The same plugins with the fault left out, to show that the suite blames the fault and no more.
SOUND = ("sound_kernels", "sound_streams")


@functools.cache
def metadata_folder():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    processes.declare_plugins(folder, **{name: f"faulty:{name}" for name in (*FAULTS, *SOUND)})
    return folder


def environment(**variables):
    return processes.environment(metadata_folder(), processes.ROOT / "tests", **variables)


def __getattr__(name):
    if name == "sound_streams" or (name in FAULTS and FAULTS[name].op is None):
        return importlib.import_module("faulty.streams").plugin(name)
    if name == "sound_kernels" or name in FAULTS:
        return _with_wrong_kernel(name)
    raise AttributeError(name)


def _with_wrong_kernel(name):
    plugin = types.ModuleType(name)
    plugin.devicehub_device = devicehub_cpu_ref.devicehub_device
    plugin.devicehub_allocator = devicehub_cpu_ref.devicehub_allocator

    @hookimpl
    def devicehub_kernels():
        from faulty import kernels

        return [*kernels.for_plugin(name), TorchCpuKernels()]

    @hookimpl
    def devicehub_storage():
        return Storage({"reversed": 1}, lambda format, dtype, shape: shape)

    plugin.devicehub_kernels, plugin.devicehub_storage = devicehub_kernels, devicehub_storage
    return plugin
