"""The genuine torch_npu's half of test_genuine.py: ``run_genuine.py FOLDER``."""

import sys
import traceback
from pathlib import Path

import torch
import torch_npu
from ecosystem import checkpoint_cases, fused_cases


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception:
        return traceback.format_exc()


def open_ours(file, mmap):
    loaded = torch.load(file, mmap=mmap)
    assert (loaded["image"] + 1).cpu().equal(loaded["image"].cpu() + 1)
    checkpoint_cases.check(loaded, "npu")
    return True


def pack(tensor):
    packed = torch_npu.npu_format_cast(tensor, 29)
    assert torch_npu.get_npu_format(packed) == 29
    return packed


def main(folder):
    assert hasattr(torch_npu, "_C")
    results = {
        name: attempt(fused_cases.run, torch_npu, case, "npu", backward=case.genuine_backward)
        for name, case in fused_cases.cases().items()
    }
    results["adam_w"] = attempt(fused_cases.adam_w_step, torch_npu, "npu")
    results["bert_adam"] = attempt(fused_cases.bert_adam_steps, torch_npu, "npu")
    results["optimizer"] = attempt(fused_cases.train_with_fused_adam_w, torch_npu, "npu")
    results["opened"] = [attempt(open_ours, folder / "ours.pt", mmap) for mmap in (False, True)]
    torch.npu.config.allow_internal_format = True
    results["nz_linear"] = attempt(fused_cases.nz_linear, torch_npu, "npu")
    torch.save(checkpoint_cases.contents("npu", pack), folder / "theirs.pt")
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
