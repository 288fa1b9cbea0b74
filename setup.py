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
from setuptools.command.build_ext import build_ext

OLDEST_TORCH = (2, 9)
DEVELOPED_ON = "2.13.0"
PACKAGES = {
    "devicehub": "devicehub",
    "devicehub_cpu_ref": "plugins/cpu_ref/devicehub_cpu_ref",
    "devicehub_npu": "plugins/npu/devicehub_npu",
}


def find_torch() -> Path | None:
    # pip's build isolation hides the user's packages through PYTHONPATH, which -I ignores.
    lookup = "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s else '')"
    users = subprocess.check_output([sys.executable, "-I", "-c", lookup], text=True).strip()
    brought = importlib.util.find_spec("torch")
    origin = users or (brought and brought.origin)
    return Path(origin).parent if origin else None


def minor_version(torch: Path) -> tuple[int, int]:
    (distribution, *_) = metadata.distributions(name="torch", path=[str(torch.parent)])
    version = Version(distribution.version)
    if version.release < OLDEST_TORCH:
        sys.exit(f"devicehub needs torch 2.9 or later, not {version}: upgrade torch first.")
    return version.major, version.minor


class CMakeBuild(build_ext):
    def run(self) -> None:
        if TORCH is None:
            sys.exit("devicehub builds against torch: install torch, then build again.")
        folders = {
            name: Path(source if self.inplace else Path(self.build_lib, name)).resolve()
            for name, source in PACKAGES.items()
        }
        # One folder for each kind of build keeps every one of them incremental.
        kind = "inplace" if self.inplace else "wheel"
        build = Path("build", f"{kind}-{sys.implementation.cache_tag}-torch{MAJOR}.{MINOR}")
        definitions = {
            "CMAKE_BUILD_TYPE": "Release",
            # The one that CMake remembers may have gone with an isolated build's environment.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "TORCH_ROOT": TORCH,
            "CORE_PACKAGE": folders["devicehub"],
            "NPU_PACKAGE": folders["devicehub_npu"],
        }
        options = [f"-D{name}={value}" for name, value in definitions.items()]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.check_call(["cmake", "-G", "Ninja", "-B", build, *options])
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        subprocess.check_call(["cmake", "--build", build, "--parallel", jobs])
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
            for inner in find_namespace_packages(source, exclude=["csrc*", "*__pycache__", "*-*"])
        ),
    ]


TORCH = find_torch()
MAJOR, MINOR = minor_version(TORCH) if TORCH else Version(DEVELOPED_ON).release[:2]

setup(
    packages=packages(),
    package_dir=PACKAGES,
    ext_modules=[Extension("devicehub._bridge", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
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
