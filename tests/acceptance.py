"""Runs a folder of torch_npu test programs on npu, unchanged and with no CPU fallback allowed.

Usage: python tests/acceptance.py FOLDER
"""

import re
import sys
from collections import Counter
from pathlib import Path

import torch
from processes import run_devicehub

# What plain torch says, on any device, to a feature that it has removed.
NO_NAMED_TENSORS = re.compile(r"TypeError: .*\bnames\b", re.DOTALL)


def tally(output):
    """Counts of outcomes in unittest's output, or None if the program did not get that far."""
    ran = re.search(r"^Ran (\d+) tests?", output, re.MULTILINE)
    if not ran:
        return None
    counts = Counter(skipped=sum(map(int, re.findall(r"skipped=(\d+)", output[ran.end() :]))))
    problems = output[: ran.start()].split("=" * 70)[1:]
    for problem in problems:
        removed = not hasattr(torch.Tensor, "names") and NO_NAMED_TENSORS.search(problem)
        counts["need named tensors" if removed else "failed"] += 1
    counts["passed"] = int(ran[1]) - counts.total()
    return counts


def main(folder):
    programs = sorted(Path(folder).glob("test_*.py"))
    if not programs:
        sys.exit(f"There is no test_*.py in {folder}.")
    total = Counter()
    for program in programs:
        done = run_devicehub("run", "-d", "npu", "--fallback", "error", program, check=False)
        counts = tally(done.stderr) or Counter(failed=1)
        if done.returncode != bool(counts["need named tensors"]):
            counts["failed"] = max(counts["failed"], 1)
        if counts["failed"]:
            print(done.stdout, done.stderr)
        print(
            f"{program.name}: {', '.join(f'{n} {outcome}' for outcome, n in counts.items() if n)}"
        )
        total += counts
    if removed := total["need named tensors"]:
        print(f"{removed} cannot run: torch {torch.__version__} has no named tensors")
    print("acceptance:", ", ".join(f"{total[n]} {n}" for n in ("passed", "failed", "skipped")))
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
