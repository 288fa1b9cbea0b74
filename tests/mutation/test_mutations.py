"""A part of ``make mutations``, which fails if parity or the suite misses its goal."""

from pathlib import Path

from processes import run

MEASURE = Path(__file__).with_name("measure.py")


def test_parity_and_the_suite_catch_mutated_kernels():
    table = run(MEASURE, 23).stdout
    assert all(f"| {kind} |" in table for kind in ("rounding", "scale", "element", "nth-call"))
