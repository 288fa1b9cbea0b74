"""The guide works as written, and the reference leaves nothing out."""

import inspect
import re
import shlex
import subprocess
import sys

import pytest
from authoring.headers import structs
from processes import ROOT
from released import store

from devicehub import plugin, registry
from devicehub.decompositions import PRIMITIVES

GUIDE = (ROOT / "docs" / "plugins.md").read_text()
REFERENCE = (ROOT / "docs" / "plugin_reference.md").read_text()


def without_times(report):
    return re.sub(r"[\d.]+ ms|Longest: .*;", "", report)


@pytest.mark.parametrize(
    ("guide", "suites"), [(GUIDE, 3), (store.pages()["plugins"], 1)], ids=["today", "released"]
)
def test_the_guide_builds_a_plugin(installation, tmp_path, guide, suites):
    folder, said = tmp_path, ""
    (folder / "in_c").mkdir(parents=True)
    for language, text in re.findall(r"```(\w*)\n(.*?)```", guide, re.S):
        if language in ("python", "toml", "c"):
            with (folder / text.split()[1]).open("a") as file:
                file.write(text)
        elif language == "sh":
            for line in text.splitlines():
                if line.startswith("cc "):
                    line = line.replace("$(python", f"$({sys.executable}")
                    subprocess.run(line, shell=True, cwd=folder, check=True)
                    continue
                done = installation.run("-m", *shlex.split(line), cwd=folder)
                said += done.stdout + done.stderr
        elif language == "text":
            assert without_times(text) in without_times(said)
    passed = map(int, re.findall(r"=+ (\d+) passed", said))
    assert sum(passed) == guide.count("\ndef test_") > 0
    assert said.count(" 0 failed,") == suites
    assert len(re.findall(r"Passed by route: .*\b[1-9]\d* native", said)) == suites


def test_the_guide_lists_the_primitives():
    section = GUIDE.partition("The primitive kernels")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w[\w.]*)`", section.partition("|---|")[2])
    assert sorted(f"aten::{name}" for name in listed) == sorted(PRIMITIVES)
    assert f"these {len(PRIMITIVES)}," in section


def test_the_reference_has_every_hook_and_function():
    assert set(re.findall(r"^\| `(devicehub_\w+)`", REFERENCE, re.M)) == set(registry.HOOKS)
    members = {
        f"{struct}.{name}": is_function
        for struct, declared in structs().items()
        for name, is_function in declared.items()
    }
    functions = set(filter(members.get, members))
    assert functions <= set(re.findall(r"`(dh_\w+\.\w+)`", REFERENCE)) <= set(members)
    for kind in (plugin.Allocator, plugin.Stream, plugin.Event, plugin.Launch):
        methods = {name for name, _ in inspect.getmembers(kind, inspect.isfunction)}
        public = {f"`{kind.__name__}.{name}(" for name in methods if not name.startswith("_")}
        assert public and not {name for name in public if name not in REFERENCE}


def test_the_reference_names_every_class_field_and_flag():
    names = {*plugin.Takes.__members__}
    for name, kind in inspect.getmembers(plugin, inspect.isclass):
        if kind.__module__ == plugin.__name__:
            names |= {name, *getattr(kind, "__dataclass_fields__", ())}
    assert names <= set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", REFERENCE))))
