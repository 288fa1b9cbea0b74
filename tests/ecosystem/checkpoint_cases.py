"""What a checkpoint holds, in a form that any process can make."""

import torch


def contents(device, pack=lambda tensor: tensor):
    def counting(*shape, dtype=torch.float32):
        return (torch.arange(torch.Size(shape).numel()) % 97).view(shape).to(dtype).to(device)

    whole = counting(6, 4)
    return {
        "whole": whole,
        "view": whole[2:, ::2].T,
        "parameter": torch.nn.Parameter(counting(3, 2)),
        "packed": pack(counting(17, 33, dtype=torch.float16)),
        "image": counting(2, 3, 4, 5),
        "number": counting(),
        "empty": counting(0, 3),
        **{
            str(dtype): counting(5, dtype=dtype)
            for dtype in (torch.bfloat16, torch.int64, torch.bool, torch.complex64)
        },
    }


def check(loaded, device_type):
    assert {tensor.device.type for tensor in loaded.values()} == {device_type}
    on_cpu = {name: tensor.cpu() for name, tensor in loaded.items()}
    torch.testing.assert_close(on_cpu, contents("cpu"), rtol=0, atol=0)
    assert isinstance(loaded["parameter"], torch.nn.Parameter)
    assert loaded["view"].stride() == (2, 4)
    loaded["whole"].zero_()
    assert not loaded["view"].cpu().any()
