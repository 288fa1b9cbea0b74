"""What training under the genuine torch_npu reaches, beyond single operators' results."""

from witness import evidence

pytestmark = evidence.needs_wheel

PROGRAM = """
import copy, pytest, torch, torch_npu
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from devicehub import parity

# Its fused optimisers join the parameters, which leaves the second at an address of 4 bytes more.
weights = [torch.ones(size).npu().requires_grad_() for size in (1, 3)]
optimiser = torch_npu.optim.NpuFusedSGD(weights, lr=0.5, momentum=0.9, weight_decay=0.5)
sum(weight.sum() for weight in weights).backward()
optimiser.step()
assert weights[1].tolist() == [0.25] * 3

x = torch.randn(4, 6)
assert x.npu().t().to("npu:1").cpu().equal(x.t())
with pytest.raises(RuntimeError, match="(?s)aclnnGeluMul.*the emulator lacks it"):
    torch_npu.npu_gelu_mul(x.npu()).cpu()


class Wrong(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args, kwargs=None):
        result = op(*args, **kwargs or {})
        if self.on and op.namespace == "npu":
            (result[0] if isinstance(result, tuple) else result).mul_(1.1)
        return result


def step(dtype):
    logits = x.to("npu", dtype).requires_grad_()
    experts = torch.tensor([[2, 0], [1, 2], [0, 1], [2, 1]], dtype=torch.int32).npu()
    torch_npu.npu_cross_entropy_loss(logits, experts[:, 0].long())[0].backward()
    torch_npu.npu_moe_init_routing_v2(logits.detach(), experts, expert_num=3)
    torch_npu.npu_anti_quant(experts, x[0, :1].npu())
    torch_npu.npu_max(logits.detach(), 1)


for Wrong.on, dtype in ((False, torch.float32), (False, torch.bfloat16), (True, torch.float32)):
    with Wrong(), parity.watch(scripts=False) as report:
        step(dtype)
    print("found", *sorted(each.op for each in report.divergences + report.unchecked))

# With private formats, the legacy operators write their saved gates packed.
torch.npu.config.allow_internal_format = True
layer = torch.nn.GRU(6, 5)
assert_close(copy.deepcopy(layer).npu()(x[None].npu())[0].cpu(), layer(x[None])[0])
"""


def test_its_optimisers_formats_and_fused_operators_work():
    # The late order holds addresses to the 32 bytes that CANN's documents ask for.
    done = evidence.emulate("-c", PROGRAM, DEVICEHUB_EMULATOR=f"cann={evidence.RELEASE}")
    *sound, wrong = (line.split()[1:] for line in done.stdout.splitlines() if line[:5] == "found")
    assert sound == [[], []]
    names = "anti_quant cross_entropy_loss cross_entropy_loss_backward max.dim moe_init_routing_v2"
    assert wrong == [f"npu::npu_{name}" for name in names.split()]
