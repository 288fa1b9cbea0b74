"""What serving software imports from torch_npu and torchair beside the operators."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.devices("npu")


def test_atbs_product_adds_in_float32(device):
    import torch_npu
    from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions

    _register_atb_extensions()
    x, weight, total = torch.randn(2, 3).half(), torch.randn(2, 4).half(), torch.randn(3, 4)
    on_card = total.to(device)
    torch_npu._npu_matmul_add_fp32(x.to(device), weight.to(device), on_card)
    assert_close(on_card.cpu(), total + torch.einsum("ki,kj->ij", x.float(), weight.float()))
    with pytest.raises(RuntimeError, match="float16 or bfloat16"):
        torch_npu._npu_matmul_add_fp32(x.float(), weight, total)


def test_options_and_profiles(device, monkeypatch, tmp_path):
    import torch_npu
    from torch_npu.npu._backends import get_soc_version
    from torch_npu.profiler import dynamic_profile, profiler

    monkeypatch.setattr(torch.npu.config, "allow_internal_format", False)
    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"disable"
    assert 220 <= get_soc_version() <= 225
    with pytest.raises(NotImplementedError, match="msMonitor"):
        dynamic_profile.step()
    with pytest.raises(NotImplementedError, match="its own"):
        torch.npu.memory.NPUPluggableAllocator("library.so", "allocate", "free")
    with pytest.raises(NotADirectoryError):
        profiler.analyse(str(tmp_path / "nothing"))


def test_torchair_replaces_patterns_and_keeps_mutations(device):
    import torchair

    def function(x, total):
        total.add_(1)
        return torch.erf(x.sin()) + total

    x, total = torch.randn(5, device=device), torch.zeros(5, device=device)
    torchair.register_replacement(lambda x: torch.erf(x.sin()), lambda x: x * 3, [x])
    config = torchair.CompilerConfig()
    with pytest.raises(NotImplementedError, match="run_eagerly"):
        torchair.get_npu_backend(compiler_config=config)
    with pytest.raises(AttributeError, match="does not have"):
        config.experimental_config.frozen_parameter = True
    config.debug.run_eagerly = True
    compiled = torch.compile(function, backend=torchair.get_npu_backend(compiler_config=config))
    assert_close(compiled(x, total), x * 3 + 1)
    assert total.tolist() == [1] * 5
