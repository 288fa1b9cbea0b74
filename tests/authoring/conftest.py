import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from processes import ROOT, environment, run


class Installation:
    """A virtual environment outside the checkout, with only devicehub's packaged files in it."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
        # The compiled libraries are this checkout's own, as a second build would take minutes.
        run("setup.py", "--quiet", "build_py", "--build-lib", self.site, cwd=ROOT)
        for built in [*ROOT.glob("devicehub/*.so"), ROOT / "devicehub" / "built_for_torch.txt"]:
            shutil.copy(built, self.site / "devicehub")
        run("-m", "compileall", "-q", "-x", "/cli/templates/", self.site)  # As pip would.
        libraries = [path for path in sys.path if path.endswith("site-packages")]
        (self.site / "libraries.pth").write_text("\n".join(libraries))

    def run(self, *arguments, cwd=None, **variables):
        # pip builds with the tools at hand, and fetches nothing. It reads "0" as "no isolation".
        variables |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
        python = self.folder / "venv" / "bin" / "python"
        options = {"cwd": cwd or self.folder, "env": environment(**variables), "text": True}
        done = subprocess.run([python, *arguments], capture_output=True, check=False, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def install(self, package):
        return self.run("-m", "pip", "install", package)


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("outside"))
    found = installation.run("-c", "import devicehub; print(devicehub.get_include())").stdout
    assert found.startswith(str(installation.site))
    return installation
