"""Runs the code of today's manual and of the first release's. The plugin guide has its own test."""

import argparse
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ROOT, environment
from released import store

from devicehub import cli

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page.stem: page.read_text() for page in PAGES}
TEXTS |= {f"released-{name}": text for name, text in store.pages().items()}
# What the fragments on a page take for granted.
CONTEXT = """
import torch
from pathlib import Path
from devicehub.plugin import Collectives, Conformance, Native, hookimpl
from devicehub_npu.library import PATH as LIBRARY

model, x, my_layer = torch.nn.Linear(4, 2), torch.ones(3, 4), torch.nn.ReLU()

def step(model=torch.square, x=None):
    return model(torch.ones(3, device="npu") if x is None else x).sum()

train_step = step
"""


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def the_hunt(page="parity"):
    return TEXTS[page].partition("## A hunt")[2].partition("\n## ")[0]


CODE = {
    f"{name}-{number}": code.replace("my_collectives", "devicehub_npu_collectives")
    for name, text in TEXTS.items()
    if name not in ("plugins", "released-plugins")
    for number, code in enumerate(blocks(text, "python"))
    if code not in the_hunt(name)
}
COMMANDS = {
    command: None
    for text in TEXTS.values()
    for block in blocks(text, "sh")
    for line in block.replace("\\\n", "").splitlines()
    for command in re.findall(r"(?<![\w/$-])(?=devicehub (\w.*))", line.partition(" #")[0])
}


@pytest.mark.devices("npu")
@pytest.mark.parametrize("code", CODE.values(), ids=CODE)
def test_the_code_in_the_docs_runs(device, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", "__file__": str(tmp_path / "page.py")}
    if "import torch" not in code:
        exec(CONTEXT, names)
    exec(code, names)
    for name in re.findall(r"^def ((?:devicehub|test)_\w+)", code, re.M):
        names[name](*[device] * len(inspect.signature(names[name]).parameters))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_commands_in_the_docs_are_understood(command, monkeypatch):
    def parse_only(parser, words):
        assert not parser.parse_known_args(words)[1]
        return argparse.Namespace(main=lambda args: 0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
    words = shlex.split(command)
    assert cli.main(words) == 0
    assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))


@pytest.mark.skipif(not (ROOT / ".witness").exists(), reason="`make test` installs torch_npu")
def test_the_hunt_goes_as_it_is_told(tmp_path):
    for language in ("python", "sh"):
        assert blocks(the_hunt(), language) == blocks(the_hunt("released-parity"), language)
    (tmp_path / "train.py").write_text(blocks(the_hunt(), "python")[0])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"env": environment(ROOT / ".witness", PATH=path), "cwd": tmp_path, "text": True}
    hunt, script, cured = (
        subprocess.run(line, shell=True, capture_output=True, check=False, **options)
        for line in "".join(blocks(the_hunt(), "sh")).splitlines()
    )
    assert hunt.returncode == 1, hunt.stderr
    assert re.findall(r"To reproduce (\S+):", hunt.stdout) == ["aten::gelu", "aten::gelu_backward"]
    assert (tmp_path / "report.html").read_text().count('class="fault"') == 8
    assert "not close" in script.stderr
    assert cured.returncode == 0, cured.stderr


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_the_demo_follows_the_cpu(device):
    import runpy

    import torch

    demo = runpy.run_path(ROOT / "examples" / "demo.py")
    for name in demo["TASKS"]:
        losses, expected = demo["train"](name, device), demo["train"](name, "cpu")
        assert losses[-1] < losses[0] / 2
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)


def test_every_aclnn_operator_has_evidence_and_the_page_says_which():
    from devicehub_npu import library

    called = {operator.name for operator in library.operators()}
    table = (ROOT / "tests" / "witness" / "operators.txt").read_text()
    witnessed = set(re.findall(r"^(\w+) witnessed", table, re.M))
    read = set(re.findall(r"^(\w+) .*(?:\d|master)$", table, re.M))
    count, rest = re.search(r"can call (\d+)(.*)", TEXTS["cann"], re.S).groups()
    assert called <= read and int(count) == len(called)
    assert set(re.findall(r"`(aclnn\w+)`", rest)) == called - witnessed


def test_the_readme_repeats_the_figures_of_the_pages():
    figures = (ROOT / "README.md").read_text().partition("## Figures")[2].partition("\n## ")[0]
    ratios, _, coverage = figures.partition("|---|")[2].partition("\n\n")
    counts = TEXTS["operators"].partition("## Coverage")[2].partition("|")[0]
    assert sorted(re.findall(r"\b\d\d+\b(?!\.\d)", counts)) == sorted(
        re.findall(r"\b\d+\b", coverage)
    )
    cells = re.findall(r"\| [\d.*]+ \|", ratios)
    assert cells and all(cell in TEXTS["performance"] for cell in cells)
