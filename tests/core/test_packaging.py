import subprocess
import venv
from pathlib import Path

import pytest
import setuptools
from processes import ROOT, environment


def egg_info_beside_torch(version, folder):
    """As under pip's build isolation: the user's torch is in the environment, but not the first."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "torch").mkdir()
    (site / "torch" / "__init__.py").touch()
    info = site / f"torch-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    return subprocess.run(
        [folder / "bin" / "python", "setup.py", "egg_info", "--egg-base", folder],
        cwd=ROOT,
        env=environment(Path(setuptools.__file__).parent.parent),
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(("version", "pin"), [("2.9.1", "2.9.*"), ("2.11.0+cu130", "2.11.*")])
def test_the_wheel_is_pinned_to_the_users_minor_release(tmp_path, version, pin):
    done = egg_info_beside_torch(version, tmp_path)
    assert done.returncode == 0, done.stderr
    assert f"torch=={pin}" in (tmp_path / "devicehub.egg-info" / "requires.txt").read_text().split()


def test_an_old_torch_is_refused_before_compiling(tmp_path):
    done = egg_info_beside_torch("2.8.0", tmp_path)
    assert done.returncode and "needs torch 2.9 or later, not 2.8.0" in done.stderr
