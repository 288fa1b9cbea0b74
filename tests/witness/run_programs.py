"""Runs the operator programs under one client, in a process that `devicehub emulate` started.

usage: run_programs.py CLIENT TRACE REPORT [--every] [--dtype NAME] [PATTERN]

The report has a JSON line for each program: how its results compare with the CPU's, and the aclnn
operators that it launched.
"""

import argparse
import json
import re
import warnings


def activate(client):
    if client == "devicehub":
        import devicehub

        devicehub.use("npu", fallback="allow")
    import torch_npu  # noqa: F401


def outcome(program):
    import torch
    from witness.program import assert_same, assert_same_shapes

    try:
        expected = program.run("cpu")
    except Exception as error:
        return "invalid", str(error)
    drew = not torch.get_rng_state().equal(torch.manual_seed(0).get_state())
    check = assert_same_shapes if program.may_be_random and drew else assert_same
    try:
        try:
            actual = program.run("npu")
        finally:
            torch.npu.synchronize()
    except Exception as error:
        return "error", str(error)
    try:
        check(actual, expected)
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("client", choices=["torch_npu", "devicehub"])
    parser.add_argument("trace", type=argparse.FileType())
    parser.add_argument("report", type=argparse.FileType("w"))
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--every", action="store_true", help="every OpInfo sample, not a few")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    activate(args.client)
    import torch
    from witness import opinfo_programs, programs, vendor_programs

    torch.set_num_threads(1)
    wanted = re.compile(args.pattern).search
    samples = opinfo_programs.generate(wanted, getattr(torch, args.dtype), args.every)
    written = (p for p in programs.PROGRAMS + vendor_programs.PROGRAMS if wanted(p.name))
    for group in (written, samples):
        for program in group:
            verdict, detail = outcome(program)
            calls = [json.loads(line) for line in args.trace if '"args"' in line or "error" in line]
            line = {
                "name": program.name,
                "verdict": verdict,
                "detail": detail[:600],
                "launches": [
                    [call["call"], call["args"]]
                    for call in calls
                    if "stream" in call and "args" in call
                ],
                "refusals": [
                    f"{call['call']}: {call['error']}" for call in calls if call["status"]
                ],
            }
            print(json.dumps(line), file=args.report, flush=True)


if __name__ == "__main__":
    main()
