"""Builds this checkout under several releases of torch and Python, and for aarch64.

Under each release, the bundled plugins and one C plugin, which is compiled only once, must pass the
quick suite. Each of Huawei's wheels that people pin must train on an emulator that is built for its
own torch. Environments and logs stay in the work folder, some 30 GB in all. It needs python3.10,
micromamba and aarch64-linux-gnu-g++ on the PATH.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: What pip is asked for, and the Python that gets it.
RELEASES = {
    "2.9": ("torch==2.9.*", sys.executable),
    "2.11": ("torch==2.11.*", "python3.10"),
    "2.13": ("torch==2.13.*", sys.executable),
    "newest": ("torch", sys.executable),
}
#: torch_npu's release, its torch, and whether that is conda-forge's CPU build or PyPI's CUDA build.
#: conda-forge's 2.14 has another pybind11 than the wheel, which then crashes.
WHEELS = {
    "torch_npu-2.9": ("2.9.1", "2.9.1", True),
    "torch_npu-2.10": ("2.10.0.post4", "2.10.0", True),
    "torch_npu-2.14": ("2.14.0", "2.14.1", False),
}
TRAINING = ROOT / "tests" / "training"
BUILD_TOOLS = ("setuptools>=77", "wheel", "packaging", "cmake", "ninja")
C_PLUGIN = "once"
CROSS_COMPILER = "aarch64-linux-gnu-g++"
ELF_AARCH64 = 183
VERSIONS = (
    "import platform, torch; print(f'torch {torch.__version__}, Python', platform.python_version())"
)


@dataclass(frozen=True)
class Target:
    name: str
    work: Path

    @property
    def folder(self):
        return self.work / self.name

    @property
    def log(self):
        return self.work / f"{self.name}.log"

    def run(self, *command, **variables):
        """Runs outside the checkout, so that only what is installed can be imported."""
        path = os.pathsep.join([str(self.folder / "bin"), os.environ["PATH"]])
        with self.log.open("a") as log:
            print("$", shlex.join(map(str, command)), file=log, flush=True)
            subprocess.run(
                command,
                cwd=self.work,
                env=os.environ | {"PATH": path} | variables,
                stdout=log,
                stderr=log,
                check=True,
            )

    def python(self, *arguments, **variables):
        self.run(self.folder / "bin" / "python", *arguments, **variables)

    def report(self, line):
        print(f"{self.name}: {line}", flush=True)

    def last_line(self, start):
        return [line for line in self.log.read_text().splitlines() if line.startswith(start)][-1]


def install_core(target):
    requirement, python = RELEASES[target.name]
    if not target.folder.exists():
        target.run(python, "-m", "venv", target.folder)
    target.python("-m", "pip", "install", "--upgrade", requirement, *BUILD_TOOLS)
    target.python("-m", "pip", "install", "--verbose", "--no-build-isolation", ROOT)
    target.python("-c", VERSIONS)
    target.report(f"built for {target.last_line('torch ')}")


def install_c_plugin(target):
    """It is compiled once for a work folder. Every later target installs the very same wheel."""
    source = target.work / C_PLUGIN
    if not any(source.glob("*.whl")):
        shutil.rmtree(source, ignore_errors=True)
        target.python("-m", "devicehub", "new", C_PLUGIN, "--lang", "c")
        target.python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", source, source)
    (wheel,) = source.glob("*.whl")
    target.python("-m", "pip", "install", "--force-reinstall", "--no-deps", wheel)
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    target.report(f"installed {wheel.name}, SHA-256 {digest[:12]}")


def passes_suite(target, plugin):
    try:
        report = target.work / f"{target.name}-{plugin}.json"
        target.python("-m", "devicehub", "test", "-d", plugin, "--quiet", "--json", report)
    except subprocess.CalledProcessError:
        target.report(f"{plugin} FAILED the quick suite; see {target.log}")
        return False
    target.report(f"{plugin} passed the quick suite")
    return True


def check_release(target):
    install_core(target)
    install_c_plugin(target)
    passed = [passes_suite(target, plugin) for plugin in ("cpu_ref", "npu", C_PLUGIN)]
    return all(passed)


def install_emulator(target):
    _, torch, from_conda = WHEELS[target.name]
    if from_conda and not target.folder.exists():
        packages = ["-c", "conda-forge", f"pytorch={torch}=cpu*", "python=3.11", "pip"]
        target.run("micromamba", "create", "--yes", "--prefix", target.folder, *packages)
    elif not target.folder.exists():
        target.run(sys.executable, "-m", "venv", target.folder)
    pins = (ROOT / "requirements-dev.txt").read_text().split()
    tools = [pin for pin in pins if pin.startswith(("pytest==", "transformers=="))]
    target.python("-m", "pip", "install", f"torch=={torch}", *BUILD_TOOLS, *tools)
    install = ["-m", "pip", "install", "--no-build-isolation"]
    target.python(*install, "--requirement", TRAINING / "requirements.txt")
    only = f"{os.environ.get('CMAKE_ARGS', '')} -DDEVICEHUB_EMULATOR=ONLY"
    target.python(*install, "--verbose", ROOT, CMAKE_ARGS=only)
    target.python("-c", VERSIONS)
    target.report(f"built the emulator for {target.last_line('torch ')}")


def check_wheel(target):
    install_emulator(target)
    release, _, from_conda = WHEELS[target.name]
    # Apart, since the run on the CPU could not import it.
    wheel = target.folder / "witness"
    options = ["--no-deps", "--upgrade", "--target", wheel]
    target.python("-m", "pip", "install", *options, f"torch-npu=={release}")
    variables = {"WITNESS": str(wheel)}
    if not from_conda:
        variables["LD_PRELOAD"] = shim = str(target.folder / "beside_cuda.so")
        target.run("c++", "-shared", "-fPIC", "-o", shim, ROOT / "tests/install/beside_cuda.cpp")
        target.report("this torch is a CUDA build, so tests/install/beside_cuda.cpp is preloaded")
    options = ["--noconftest", "--capture", "no", "-k", "emulate"]
    target.python("-m", "pytest", TRAINING / "check.py", *options, **variables)
    outcome = target.last_line("=").strip("= ")
    target.report(f"torch_npu {release} trains with the CPU's losses ({outcome})")
    return True


def cross_compile(target):
    """Builds against torch's aarch64 wheel, with this Python's headers. Nothing runs."""
    site, build, packages = (target.folder / part for part in ("site", "build", "packages"))
    if not site.exists():
        wheel = ["--platform=manylinux_2_28_aarch64", "--no-deps", RELEASES["2.9"][0]]
        target.run(sys.executable, "-m", "pip", "install", "--target", site, *wheel)
    definitions = {
        # With CMAKE_SYSTEM_NAME too, CMake would refuse this machine's Python.
        "CMAKE_CXX_COMPILER": CROSS_COMPILER,
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "TORCH_ROOT": site / "torch",
        "CORE_PACKAGE": packages / "devicehub",
        "NPU_PACKAGE": packages / "devicehub_npu",
    }
    options = [f"-D{name}={value}" for name, value in definitions.items()]
    options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    target.run("cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *options)
    target.run("cmake", "--build", build)
    machines = [library.read_bytes()[18] for library in packages.rglob("*.so")]
    target.report(f"{machines.count(ELF_AARCH64)} of {len(machines)} libraries are for aarch64")
    return set(machines) == {ELF_AARCH64}


CHECKS = {
    **dict.fromkeys(RELEASES, check_release),
    **dict.fromkeys(WHEELS, check_wheel),
    "aarch64": cross_compile,
}


def passes(target):
    target.log.write_text("")
    try:
        return CHECKS[target.name](target)
    except subprocess.CalledProcessError:
        target.report(f"FAILED at {target.last_line('$ ')}; see {target.log}")
    except FileNotFoundError as error:
        target.report(f"FAILED: install {error.filename}")
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "versions", metavar="FOLDER")
    args = parser.parse_args()
    work = args.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    failed = [name for name in args.only if not passes(Target(name, work))]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
