"""Mistakes that PyTorch programs make with streams. Each case is run as it is, and then mended.

As a script this runs one client, ours or Huawei's, and prints what each case raises. A case's
docstring is a pattern for the error.
"""

import json
import os
import tempfile


def case_missing_wait(torch, side, mended):
    r"race: aclnnNeg on stream \d+ reads .* aclnn\w*Mul\w* on stream \d+ writes"
    x = torch.ones(64, device="npu")
    torch.npu.synchronize()
    with torch.npu.stream(side):
        x.mul_(2)
    if mended:
        torch.npu.current_stream().wait_stream(side)
    assert x.neg().tolist() == [-2] * 64


def case_missing_record_stream(torch, side, mended):
    r"race: aclnnExp .* writes .* aclnnNeg .* reads.*use after free.*record_stream"
    x, other = torch.ones(3 << 20, device="npu"), torch.zeros(3 << 20, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        y = x.neg()
    if mended:
        x.record_stream(side)
    del x
    other.exp()
    torch.npu.synchronize()
    assert y[0].item() == -1


def case_pinned_source_reused(torch, side, mended):
    r"race: the host wrote pinned memory .* aclrtMemcpyAsync"
    batch = torch.ones(64).pin_memory()
    x = batch.to("npu", non_blocking=True)
    launched(torch)
    if mended:
        torch.npu.synchronize()
    batch.zero_()
    assert x.tolist() == [1] * 64


def case_replay_without_a_wait(torch, side, mended):
    r"race: aclnnNeg in a graph .* reads .* aclnn\w*Mul\w* on stream \d+ writes"
    x, graph = torch.ones(64, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x.neg()
    torch.npu.synchronize()
    with torch.npu.stream(side):
        x.mul_(2)
    if mended:
        torch.npu.current_stream().wait_stream(side)
    graph.replay()
    assert y.tolist() == [-2] * 64


def case_graph_outlives_its_input(torch, side, mended):
    r"use after free: aclnnNeg in a graph .* aclnnExp wrote there last"
    x, graph = torch.zeros(3 << 20, device="npu").exp(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x.neg()
    if not mended:
        del x
    torch.npu.empty_cache()
    graph.replay()
    assert y[0].item() == -1


def launched(torch):
    """torch_npu makes its calls on a thread of their own, and lets that catch up here."""
    getattr(torch.npu.current_stream(), "npu_stream", None)


CASES = {name: case for name, case in vars().copy().items() if name.startswith("case_")}


def run(torch, case):
    side, errors = torch.npu.Stream(), []
    with tempfile.TemporaryFile("w+") as stderr:
        os.dup2(stderr.fileno(), 2)
        for mended in (True, False):
            try:
                torch.npu.synchronize()
                torch.npu.empty_cache()
                case(torch, side, mended)
                errors.append("")
            except Exception as error:
                errors.append(repr(error))
        stderr.seek(0)
        return [*errors, stderr.read()]


if __name__ == "__main__":
    import torch
    import torch_npu  # noqa: F401

    # torch_npu does not go on after a failure.
    for name, case in CASES.items():
        if os.fork() == 0:
            print(json.dumps([name, *run(torch, case)]), flush=True)
            os._exit(0)
        os.wait()
