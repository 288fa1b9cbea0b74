"""Installs the last commit in every supported way, and runs the demo in each fresh environment.

It makes real builds and needs an index, so it is no part of the usual test run. It needs uv, and
without ccache each case costs a whole build.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bystander
import hollow

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

TORCH = "torch==2.13.0"
# Exactly this is PyPI's build, which on x86-64 is for CUDA.
CUDA_TORCH = "torch===2.13.0"
DEPENDENCIES = ["cloudpickle", "expecttest", "jinja2", "numpy", "rich"]


def run(*command, **options):
    words, output = (
        list(map(str, command)),
        {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT},
    )
    done = subprocess.run(words, text=True, check=False, **output, **options)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stdout[-6000:]}")
    return done.stdout


class Environment:
    """A virtual environment. It is never activated, so that an installer gets no hint from that."""

    def __init__(self, scratch):
        self.folder = scratch / "environment"
        self.python = self.folder / "bin" / "python"
        shutil.rmtree(self.folder, ignore_errors=True)
        run("uv", "venv", "--python", sys.executable, self.folder)
        self.uv("pip")

    def pip(self, *arguments):
        return run(
            self.python, "-m", "pip", "install", "--no-compile", "--no-cache-dir", *arguments
        )

    def uv(self, *arguments):
        return run("uv", "pip", "install", "--python", self.python, *arguments)

    def torch(self):
        return run(self.python, "-c", "import torch; print(torch.__version__)").split()[-1]

    def check(self, scratch):
        assert "Calls by route" in run(self.python, scratch / "demo.py")
        run(self.folder / "bin" / "devicehub", "doctor", "-d", "npu", "--smoke")
        # Away from the checkout, the emulator must find torch's libraries by itself.
        load = "import ctypes; ctypes.CDLL('libopapi.so')"
        run(self.folder / "bin" / "devicehub", "emulate", "--", self.python, "-c", load)
        return f"torch {self.torch()}"


@functools.cache
def source(kind, scratch):
    """Each is made from the one before, so that a file left out of any is missed."""
    if kind == "clone":
        run("git", "clone", "--quiet", ROOT, scratch / "clone")
        return scratch / "clone"
    if kind == "git":
        return f"git+{source('clone', scratch).as_uri()}"
    if kind == "sdist":
        clone = source("clone", scratch)
        run(sys.executable, "setup.py", "sdist", "--dist-dir", scratch, cwd=clone)
        return next(scratch.glob("devicehub-*.tar.gz"))
    builder = Environment(scratch)
    builder.uv(TORCH)
    sdist = source("sdist", scratch)
    run(builder.python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", scratch, sdist)
    return next(scratch.glob("devicehub-*.whl"))


def beside_torch(installer, kind, scratch):
    package, environment = source(kind, scratch), Environment(scratch)
    environment.uv(TORCH, "pytest", *DEPENDENCIES)
    before = bystander.observe(environment.python)
    getattr(environment, installer)(package)
    assert (after := bystander.observe(environment.python)) == before, (before, after)
    return environment.check(scratch)


def without_torch(installer, scratch):
    package, environment = source("sdist", scratch), Environment(scratch)
    getattr(environment, installer)(package)
    return environment.check(scratch)


def beside_cuda(scratch):
    package, environment = source("sdist", scratch), Environment(scratch)
    environment.uv(CUDA_TORCH)
    environment.uv(package)
    assert "+cu" in environment.torch()
    return environment.check(scratch)


def keeps_another_release(scratch):
    """A build that does not see the user's torch would replace it. This only plans the install."""
    package, environment = source("sdist", scratch), Environment(scratch)
    hollow.add_torch(environment.folder, "2.10.0")
    for output in (
        environment.pip("--dry-run", package),
        environment.pip("--dry-run", "--use-feature=venv-isolation", package),
        environment.uv("--dry-run", "--no-cache", package),
    ):
        plan = output.rpartition("Would install")[2]
        assert "devicehub" in plan and "torch" not in plan, output
    return "torch 2.10.0"


def offline(scratch):
    section = (ROOT / "docs" / "install.md").read_text().partition("## With no network")[2]
    connected, cut_off = re.findall(r"```sh\n(.*?)```", section, re.S)[:2]
    package, environment = source("sdist", scratch), Environment(scratch)
    path = f"{environment.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    variables = {**os.environ, "DEVICEHUB": str(package), "PATH": path}
    environment.uv(TORCH)
    run("sh", "-ec", connected, env=variables)

    environment = Environment(scratch)
    variables = {name: value for name, value in variables.items() if not name.startswith("PIP_")}
    variables["PIP_CONFIG_FILE"] = os.devnull
    run("unshare", "--map-root-user", "--net", "sh", "-ec", cut_off, env=variables)
    return environment.check(scratch)


CASES = {
    **{
        f"{installer}-{kind}": functools.partial(beside_torch, installer, kind)
        for kind in ("wheel", "sdist", "git")
        for installer in ("pip", "uv")
    },
    **{f"{tool}-no-torch": functools.partial(without_torch, tool) for tool in ("pip", "uv")},
    "offline": offline,
    "cuda": beside_cuda,
    "another-release": keeps_another_release,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {' '.join(unknown)}")
    if shutil.which("ccache"):
        launcher = [sys.executable, "-S", str(HERE / "cached_compiler.py")]
        os.environ["CMAKE_CXX_COMPILER_LAUNCHER"] = ";".join(launcher)
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.chdir(scratch)
        shutil.copy(ROOT / "examples" / "demo.py", scratch)
        os.environ["UV_CACHE_DIR"] = str(scratch / "uv")
        # Or each environment compiles torch's Python again.
        os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        for name in ("PYTHONPATH", "VIRTUAL_ENV"):
            os.environ.pop(name, None)
        for name in names:
            if (scratch / "uv").exists():
                run("uv", "cache", "clean", "devicehub")
            start = time.monotonic()
            try:
                outcome = f"ok, {CASES[name](scratch)}"
            except (AssertionError, RuntimeError) as error:
                failures += 1
                outcome = f"FAILED: {error}"
            print(f"{name} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
