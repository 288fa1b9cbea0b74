import re

import pytest
from processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "docs" / "using.md"]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.devices("npu")
@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS)
def test_the_code_in_the_docs_runs(device, code):
    exec(code, {})


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.S)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_demo_follows_the_cpu(device):
    import runpy

    import torch

    demo = runpy.run_path(ROOT / "examples" / "demo.py")
    for name in demo["TASKS"]:
        losses, expected = demo["train"](name, device), demo["train"](name, "cpu")
        assert losses[-1] < losses[0] / 2
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
