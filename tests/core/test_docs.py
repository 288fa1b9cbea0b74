"""Runs the manual's code. The pages on writing a plugin have tests of their own."""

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

from devicehub import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def the_hunt():
    page = (ROOT / "docs" / "parity.md").read_text()
    return page.partition("## A hunt")[2].partition("\n## ")[0]


CODE = {
    f"{page.stem}-{number}": code
    for page in PAGES
    if not page.stem.startswith("plugin")
    for number, code in enumerate(blocks(page.read_text(), "python"))
    if code not in the_hunt()
}
COMMANDS = [
    command
    for page in PAGES
    for block in blocks(page.read_text(), "sh")
    for line in block.replace("\\\n", "").splitlines()
    for command in re.findall(r"(?<![\w/$-])(?=devicehub (\w.*))", line.partition(" #")[0])
]


@pytest.mark.devices("npu")
@pytest.mark.parametrize("code", CODE.values(), ids=CODE)
def test_the_code_in_the_docs_runs(device, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", "__file__": str(tmp_path / "page.py")}
    if "import torch" not in code:
        exec(CONTEXT, names)
    exec(code.replace("my_collectives", "devicehub_npu_collectives"), names)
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
    import runpy

    section = runpy.run_path(ROOT / "docs" / "make_operators.py")["evidence_section"]()
    assert section in (ROOT / "docs" / "operators.md").read_text()
    assert "| neither | 0 |" in section
