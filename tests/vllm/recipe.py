"""The manual's commands for vLLM. As a program, it makes the environment that they run in."""

import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def commands(page, heading):
    """The blocks of shell under a heading."""
    section = (DOCS / page).read_text().split(f"# {heading}\n")[1].partition("\n#")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


def install(folder):
    """Behind its own packages it sees this Python's, so it shares torch and devicehub."""
    (script,) = commands("serving.md", "Installing")
    stamp = folder / "installed.sh"
    if stamp.exists() and stamp.read_text() == script:
        return
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    shared = site.getsitepackages()[0]
    (packages / "shared.pth").write_text(f"import site; site.addsitedir({shared!r})\n")
    path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], env=os.environ | {"PATH": path}, check=True)
    stamp.write_text(script)


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
