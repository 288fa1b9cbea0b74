"""``devicehub new``."""

import pytest
import yaml

from devicehub import cli
from devicehub.suite.report.results import Report

KERNELS = ("add", "mm", "nn.functional.relu")
#: What CI runs of the suite. In most of the rest, the CPU stands in for these plugins.
PART = ("--op", *KERNELS, "runtime.*", "training.*", "nn.Linear", "index_*")


@pytest.mark.parametrize("language", ["python", "c"])
def test_an_untouched_package_installs_passes_the_suite_and_trains(
    installation, language, everything
):
    name = f"my_{language}"
    installation.run("-m", "devicehub", "new", name, "--lang", language)
    package = installation.folder / name
    installation.install(package)

    assert "2 passed" in installation.run("-m", "pytest", "--devicehub", name, package).stdout
    part = () if everything else PART
    installation.run("-m", "devicehub", "test", "-d", name, "-q", "--json", "report.json", *part)
    report = Report.load(installation.folder / "report.json")
    assert report.totals()["passed"] > (20_000 if everything else 500)
    for subject in KERNELS:
        assert report.rows[f"{subject}/float32"].forward["native"]
        declined = report.rows[f"{subject}/float64"].forward
        assert declined["fallback"] and not declined["native"]
    # A report keeps one reason for an operator, and that of add and mm is a sparse sample's.
    assert "takes only float32" in str(report.rows["nn.functional.relu/float64"].forward_fallbacks)

    workflow = yaml.safe_load((package / ".github" / "workflows" / "ci.yml").read_text())
    assert {"run": f"devicehub test -d {name} --quiet"} in workflow["jobs"]["test"]["steps"]


def test_the_python_plugin_is_short():
    files = (cli.new.TEMPLATES / "python").rglob("*.py")
    assert 0 < sum(len(file.read_text().splitlines()) for file in files) <= 80


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        *((bad, "lower-case") for bad in ("npu2", "my-npu", "Npu", "../x", "", "x_", "class")),
        *((used, "torch already uses") for used in ("cuda", "opencl", "nn", "train", "leaf")),
        ("npu", "is installed"),
        ("x" * 300, "Cannot write"),
        ("x" * 250, "Cannot write"),
        *((existing, "exists") for existing in ("folder", "vacant", "file", "link")),
    ],
    ids=lambda value: value[:8],
)
def test_a_refusal_changes_nothing(name, complaint, tmp_path, monkeypatch, capsys):
    (tmp_path / "vacant").mkdir()
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "README.md").write_text("mine")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["new", name]) == 2
    assert complaint in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before
    assert {path.read_text() for path in before if path.is_file()} == {"mine"}
