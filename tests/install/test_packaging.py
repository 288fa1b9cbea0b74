"""The cheap half of matrix.py: nothing here compiles, or needs an index."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import setuptools
from install import bystander, hollow
from processes import ROOT, environment, run_code

PACKAGES = ("devicehub", "plugins/cpu_ref/devicehub_cpu_ref", "plugins/npu/devicehub_npu")


def python_with(torch_version, folder):
    venv.create(folder)
    if torch_version:
        hollow.add_torch(folder, torch_version)
    return folder / "bin" / "python"


def requirements(installer, python, folder, **variables):
    """As in an isolated build, another torch may be first on the path."""
    done = subprocess.run(
        [*installer, python, "setup.py", "egg_info", "--egg-base", folder],
        cwd=ROOT,
        env=environment(Path(setuptools.__file__).parent.parent, **variables),
        capture_output=True,
        text=True,
        check=False,
    )
    listed = folder / "devicehub.egg-info" / "requires.txt"
    return done.stderr if done.returncode else listed.read_text().split()


@pytest.mark.parametrize(("version", "pin"), [("2.9.1", "2.9.*"), ("2.11.0+cu130", "2.11.*")])
def test_the_wheel_is_pinned_to_the_users_minor_release(tmp_path, version, pin):
    assert f"torch=={pin}" in requirements([], python_with(version, tmp_path), tmp_path)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_build_in_an_environment_of_its_own_finds_the_users_torch(tmp_path, installer):
    users, builder = python_with("2.10.0", tmp_path / "user"), python_with(None, tmp_path / "build")
    parents = {
        "pip": [users, "-c", "import subprocess, sys; subprocess.check_call(sys.argv[1:])"],
        "uv": ["sh", "-c", 'exec 3>"$0"; "$@"; exit', tmp_path / "user" / ".lock"],
    }
    assert "torch==2.10.*" in requirements(parents[installer], builder, tmp_path, UV="uv")


def test_an_old_torch_is_refused_before_compiling(tmp_path):
    error = requirements([], python_with("2.8.0", tmp_path), tmp_path)
    assert "needs torch 2.9 or later, not 2.8.0" in error


def test_the_sdist_and_its_wheel_hold_every_file_and_no_other(tmp_path):
    def build(kind, folder, **options):
        code = f"import setuptools.build_meta as b; b.build_{kind}({str(tmp_path)!r})"
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, **options)

    def under(folders, names):
        return {name for name in names if name.startswith(tuple(f"{each}/" for each in folders))}

    # With what an in-place build has left in them.
    for name in ("devicehub", "plugins"):
        shutil.copytree(
            ROOT / name, tmp_path / "clone" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in (name for name in tracked if "/" not in name):
        shutil.copy(ROOT / name, tmp_path / "clone")
    build("sdist", tmp_path / "clone")
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path, filter="data")
        shipped = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    assert under(["devicehub", "plugins"], shipped) == under(["devicehub", "plugins"], tracked)
    assert {"CMakeLists.txt", "LICENSE"} <= shipped

    unpacked = next(tmp_path.glob("devicehub-*/setup.py")).parent
    assert "Dynamic: Requires-Dist" in (unpacked / "PKG-INFO").read_text()
    (tools := tmp_path / "tools").mkdir()
    for tool in ("cmake", "ninja"):
        (tools / tool).symlink_to(shutil.which("true"))
    variables = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    build("wheel", unpacked, env=variables)
    (next(unpacked.glob("build/lib.*/devicehub")) / "for_another_torch.so").touch()
    build("wheel", unpacked, env=variables)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        installed = {name for name in wheel.namelist() if not name.startswith("devicehub-")}
    expected = {
        str(Path(name).relative_to(Path(package).parent))
        for package in PACKAGES
        for name in under([package], tracked) - under(["devicehub/csrc"], tracked)
    }
    assert installed == expected | {"devicehub/built_for_torch.txt"}


def test_programs_that_ask_for_no_device_see_no_change():
    def observe(autoload, *options):
        env = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
        return bystander.observe(sys.executable, *options, env=env)

    assert observe("1") == observe("0", "-p", "no:devicehub")


def test_torchs_entry_point_loads_none_of_our_dependencies():
    run_code("""
        import sys
        from importlib import metadata
        metadata.entry_points(group="torch.backends")["devicehub"].load()()
        assert not {"pluggy", "devicehub._core.activation"} & set(sys.modules)
    """)
