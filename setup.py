"""Builds the C++ libraries with CMake, against the torch that the user has."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.version import Version
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

OLDEST_TORCH = (2, 9)
DEVELOPED_ON = "2.13.0"
PACKAGES = {
    "devicehub": "devicehub",
    "devicehub_cpu_ref": "plugins/cpu_ref/devicehub_cpu_ref",
    "devicehub_npu": "plugins/npu/devicehub_npu",
}
NOT_PACKAGES = ["csrc*", "emulated_cann*", "cli.templates*", "*__pycache__", "*-*"]


def installers_python() -> str | None:
    """The Python of the environment that the parent process is installing into.

    No standard tells an isolated build that, and a guess would replace the user's torch.
    """
    installer = Path("/proc", str(os.getppid()))
    program = os.fsdecode((installer / "cmdline").read_bytes().partition(b"\0")[0])
    if Path(program).name.startswith("python"):
        own = str(Path(sys.executable).parent)
        return shutil.which(
            program, path=os.pathsep.join(p for p in os.get_exec_path() if p != own)
        )
    if "UV" not in os.environ:
        return None
    # uv holds a lock in the virtual environment that it changes. Any other is this one's base.
    for descriptor in (installer / "fd").iterdir():
        lock = Path(os.path.realpath(descriptor))
        if lock.name == ".lock" and lock.with_name("pyvenv.cfg").exists():
            return str(lock.parent / "bin" / "python")
    return sys._base_executable


def torch_of(python: str | None) -> str | None:
    # pip's build isolation hides the user's packages through variables, which -E ignores.
    lookup = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"
    return python and subprocess.check_output([python, "-E", "-c", lookup], text=True).strip()


def find_torch() -> Path | None:
    brought = importlib.util.find_spec("torch")
    origin = (
        torch_of(sys.executable) or torch_of(installers_python()) or (brought and brought.origin)
    )
    return Path(origin).parent if origin else None


def minor_version(torch: Path) -> tuple[int, int]:
    (distribution, *_) = metadata.distributions(name="torch", path=[str(torch.parent)])
    version = Version(distribution.version)
    if version.release < OLDEST_TORCH:
        sys.exit(f"devicehub needs torch 2.9 or later, not {version}: upgrade torch first.")
    return version.major, version.minor


class FreshBuild(build):
    """What an earlier build left may be for another torch, and would look up to date."""

    def run(self) -> None:
        for name in PACKAGES:
            shutil.rmtree(Path(self.build_lib, name), ignore_errors=True)
        super().run()


class UnpinnedSdist(sdist):
    """uv knows the mark only in this spelling, and would else install the sdist's maker's torch."""

    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        info = Path(base_dir, "PKG-INFO")
        text = info.read_text("utf-8").replace("Dynamic: requires-dist", "Dynamic: Requires-Dist")
        info.write_text(text, "utf-8")


class CMakeBuild(build_ext):
    def run(self) -> None:
        if TORCH is None:
            sys.exit("devicehub builds against torch: install torch, then build again.")
        if missing := [tool for tool in ("cmake", "ninja") if not shutil.which(tool)]:
            sys.exit(f"devicehub builds with CMake and Ninja: pip install {' '.join(missing)}")
        folders = {
            name: Path(source if self.inplace else Path(self.build_lib, name)).resolve()
            for name, source in PACKAGES.items()
        }
        # One folder for each kind of build keeps every one of them incremental.
        kind = "inplace" if self.inplace else "wheel"
        tree = Path("build", f"{kind}-{sys.implementation.cache_tag}-torch{MAJOR}.{MINOR}")
        definitions = {
            "CMAKE_BUILD_TYPE": "Release",
            # The one that CMake remembers may have gone with an isolated build's environment.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "TORCH_ROOT": TORCH,
            # CMake would remember an earlier build's choice.
            "DEVICEHUB_EMULATOR": "ON",
            "CORE_PACKAGE": folders["devicehub"],
            "NPU_PACKAGE": folders["devicehub_npu"],
        }
        options = [f"-D{name}={value}" for name, value in definitions.items()]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.check_call(["cmake", "-G", "Ninja", "-B", tree, *options])
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        subprocess.check_call(["cmake", "--build", tree, "--parallel", jobs])
        (folders["devicehub"] / "built_for_torch.txt").write_text(f"{MAJOR}.{MINOR}")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


def packages() -> list[str]:
    return [
        *PACKAGES,
        *(
            f"{name}.{inner}"
            for name, source in PACKAGES.items()
            for inner in find_namespace_packages(source, exclude=NOT_PACKAGES)
        ),
    ]


if sys.platform != "linux":
    sys.exit("devicehub runs on Linux only.")
TORCH = find_torch()
MAJOR, MINOR = minor_version(TORCH) if TORCH else Version(DEVELOPED_ON).release[:2]

setup(
    packages=packages(),
    package_dir=PACKAGES,
    ext_modules=[Extension("devicehub._bridge", sources=[])],
    cmdclass={"build": FreshBuild, "build_ext": CMakeBuild, "sdist": UnpinnedSdist},
    setup_requires=[] if TORCH else [f"torch=={DEVELOPED_ON}"],
    install_requires=[
        f"torch=={MAJOR}.{MINOR}.*",
        "cloudpickle",
        "expecttest",  # torch's OpInfo database imports it
        "jinja2",
        "numpy",
        "pluggy>=1.5",
        "rich",
    ],
)
