"""docs/operators.md: what its rows say, and that the suite knows its names."""

import re
import runpy
from collections import Counter

import pytest
from processes import ROOT

from devicehub.suite.report.results import Row

SCRIPT = runpy.run_path(ROOT / "docs" / "make_operators.py")


def row(dtype="float32", downloaded=0, backward=(), **forward):
    made = Row("op", dtype, "opinfo", forward=Counter(forward), backward=Counter(dict(backward)))
    made.downloaded = downloaded
    if "fallback" in forward:
        made.forward_fallbacks = {"aten::op": "its kernel declined: it is empty"}
    return made


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ([row(view=3, refused=9)], "no kernel"),
        ([row(native=4, view=9, fallback=2)], "native; CPU: 2 of 6 samples (it is empty)"),
        ([row(decomposed=5, native=5)], "native; decomposed: 5 of 10 samples"),
        ([row(decomposed=5, native=1)], "decomposed"),
        ([row(native=9, failed=1)], "native; fails: 1 of 10 samples"),
        ([row(native=2, downloaded=256)], "native; torch reads an operand on the host"),
        (
            [row(native=2, backward={"fallback": 2}), row("float64", decomposed=2, failed=1)],
            "native; decomposed: float64; CPU: gradient; fails: float64 in part",
        ),
        ([row(native=2), row("bool", native=1, decomposed=1)], "native; decomposed: bool"),
        ([row("int64", native=1)], "native: int64"),
    ],
)
def test_a_row_gives_the_usual_route_and_then_the_exceptions(rows, text):
    assert SCRIPT["answer"]({each.dtype: each for each in rows}) == text


def test_an_entry_that_seldom_leaves_the_device_says_so():
    why = SCRIPT["why_it_leaves"]
    assert why(row(native=4, fallback=2)) == "in 2 of 6 samples, its kernel declined: it is empty"
    assert why(row(fallback=2)) == "its kernel declined: it is empty"


@pytest.mark.devices("cpu_ref")
def test_the_suite_takes_every_name_on_the_page(device):
    import torch

    from devicehub._core import activation
    from devicehub.suite.run.catalog import jobs_for
    from devicehub.suite.selection import Selection

    tables = SCRIPT["PAGE"].read_text().partition(SCRIPT["MARKER"])[2]
    if f"with torch {torch.__version__}," not in tables:
        pytest.skip("each release of torch has other entries")
    names = set(re.findall(r"`([^`]+)`", tables))
    jobs = jobs_for(activation.active(), Selection(subjects=names))
    chosen = {job.subject.name.replace("nn.functional.", "F.") for job in jobs}
    assert "F.relu" in chosen and chosen <= names


@pytest.mark.devices("npu")
def test_the_coverage_and_the_launches_are_current(device):
    import torch

    page = SCRIPT["PAGE"].read_text()
    if f"with torch {torch.__version__}," not in page:
        pytest.skip("each release of torch has other entries")
    counted = SCRIPT["counts"](lambda _, source: source == "opinfo")
    assert "\n".join(SCRIPT["coverage"](counted)) in page
    listed = {name: most for name, (_, most) in SCRIPT["on_page"]().items() if name in counted}
    assert len(listed) > 650
    assert listed == {name: str(counted[name].launches) for name in listed}

    figures = re.findall(r"\d+", page.partition("**")[2].partition("need no kernel")[0])
    staying, entries, _, *kinds = figures
    sentence = (ROOT / "README.md").read_text().partition("Of the ")[2].partition("need none")[0]
    assert re.findall(r"\b\d+", sentence) == [entries, staying, *kinds]
