"""A private name of torch that has gone disables one feature, with a clear error, and no other."""

import pytest
from processes import run_code

from devicehub._torch import private

#: A name to delete, the feature that needs it, and a use of the feature.
LOSSES = {
    "torch._TorchCompileInductorWrapper": ("torch.compile", "torch.compile(torch.sin)(x)"),
    "torch._utils._rebuild_sparse_tensor": ("Saving and loading", "torch.save(x, io.BytesIO())"),
    "torch._C._to_dlpack_versioned": ("DLPack", "x.__dlpack__()"),
    "torch._C._any_requires_grad": ("A vendor's operator", "torch.ops.npu.npu_swiglu(x)"),
    "torch._C._current_graph_task_id": ("Parity", "devicehub.parity.compare(torch.sin, x.cpu())"),
    "torch._C._set_conj": ("The judge", "devicehub.parity.watch().__enter__()"),
    "torch._C._TorchDispatchModeKey": ("Casting to a format", "devicehub.formats.cast(x, 29)"),
    "torch._C._accelerator_setDeviceIndex": ("set_device", "torch.npu.set_device(0)"),
    "torch.jit._builtins._find_builtin": ("devicehub.alias_cuda", "devicehub.alias_cuda('hccl')"),
    "torch.amp.autocast_mode._cast": (
        "flex_attention",
        "import torch.nn.attention.flex_attention as f; f.flex_attention(x, x, x)",
    ),
}
PROGRAM = """
import contextlib, io, os, sys, torch, torch._dynamo, devicehub, devicehub.cli

def main(name, feature, use):
    exec(f"del {name}")
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert devicehub.cli.main(["doctor", "-d", "cpu_ref"]) == 0
    assert [line for line in said.getvalue().splitlines() if feature in line and name in line]
    x = torch.ones(2, 4, device=devicehub.use("npu"), requires_grad=True)
    (x @ x.T).sum().backward()
    assert x.grad.sum().item() == 32
    x = x.detach()
    try:
        exec(use)
    except RuntimeError as error:
        print(feature in str(error) and f"lacks {name}." in str(error) or error, flush=True)

for name, (feature, use) in %r.items():
    if not os.fork():
        sys.exit(main(name, feature, use))
    os.wait()
"""


def test_this_torch_has_every_name():
    assert not any(map(private.problem, private.NEEDS))


def test_a_lost_name_disables_one_feature():
    done = run_code(PROGRAM % LOSSES)
    assert done.stdout.splitlines() == ["True"] * len(LOSSES), done.stderr


def test_activation_is_refused_before_it_changes_anything():
    code = "import torch, devicehub; del torch._register_device_module; devicehub.use('cpu_ref')"
    with pytest.raises(AssertionError, match=r"ActivationError: .* lacks torch._register_device"):
        run_code(code)
