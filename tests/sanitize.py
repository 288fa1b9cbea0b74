"""Builds the C++ with a compiler's sanitizer in a copy of the tree, and runs tests there.

Any report fails the run, whichever process made it.
"""

import argparse
import os
import shutil
import subprocess
import sys

from processes import ROOT

ON_ONE_THREAD = [
    *("tests/core", "tests/faults", "tests/npu", "tests/emulator", "tests/distributed"),
    *("tests/ecosystem/test_fused.py", "tests/ecosystem/test_profiler.py"),
    "tests/suite/test_bundled.py",
    # A sanitizer holds on to freed memory, and maps far more than these two allow.
    "--deselect=tests/faults/test_bad_input.py",
    "--deselect=tests/faults/test_memory.py::test_ten_thousand_steps",
    # One crashes on purpose, and the other finds the sanitizer's own library.
    "--deselect=tests/emulator/test_runtime.py::test_the_host_faults_on_device_memory",
    "--deselect=tests/npu/test_installations.py::test_the_library_imports_nothing",
]
ON_MANY_THREADS = [
    *("tests/faults/test_threads.py", "tests/faults/test_random_programs.py"),
    *("tests/core/test_runtime.py", "tests/core/test_copies.py", "tests/core/test_graphs.py"),
    *("tests/ecosystem/test_profiler.py", "tests/distributed/test_collectives.py"),
    "tests/npu/test_launch_thread.py",
    # The genuine wheel's launch queue is ordered by atomics that the sanitizer cannot see.
    "--deselect=tests/distributed/test_collectives.py::test_torch_npu",
]
# The compiler's name for it, its libraries, its options, and the tests.
SANITIZERS = {
    "address": (
        "address,undefined",
        ["libasan.so", "libubsan.so"],
        "detect_leaks=0:allocator_may_return_null=1:print_stacktrace=1",
        ON_ONE_THREAD,
    ),
    "thread": (
        "thread",
        ["libtsan.so"],
        # torch and Python order their threads with atomics that it cannot see.
        "ignore_noninstrumented_modules=1:allocator_may_return_null=1:die_after_fork=0"
        f":suppressions={ROOT}/tests/tsan_suppressions.txt",
        ON_MANY_THREADS,
    ),
}


def output_of(*command):
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def copy_tree(to):
    """Keeps the times of files, and so the build incremental."""
    for name in output_of("git", "ls-files").splitlines():
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, to / name)
    if not (to / ".witness").is_symlink():
        (to / ".witness").symlink_to(ROOT / ".witness")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sanitizer", choices=SANITIZERS)
    parser.add_argument("tests", nargs=argparse.REMAINDER, help="for pytest, in place of the usual")
    options = parser.parse_args()
    flag, libraries, settings, tests = SANITIZERS[options.sanitizer]
    tree = ROOT / "build" / f"sanitize-{options.sanitizer}"
    copy_tree(tree)
    flags = f"'-DCMAKE_CXX_FLAGS=-fsanitize={flag} -fno-sanitize=vptr -g1' -DDEVICEHUB_WERROR=OFF"
    subprocess.run(
        [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"],
        cwd=tree,
        env={**os.environ, "CMAKE_ARGS": flags},
        check=True,
    )

    reports = tree / "reports"
    shutil.rmtree(reports, ignore_errors=True)
    reports.mkdir()
    # Python is not linked to libstdc++, and a sanitizer must find it there when it starts.
    preload = [
        output_of("c++", f"-print-file-name={name}") for name in [*libraries, "libstdc++.so"]
    ]
    variables = {
        **os.environ,
        **{
            f"{kind}SAN_OPTIONS": f"{settings}:log_path={reports}/report"
            for kind in ("A", "UB", "T")
        },
        "LD_PRELOAD": ":".join(preload),
        "PYTHONPATH": os.pathsep.join(
            str(tree / x) for x in (".", "plugins/cpu_ref", "plugins/npu")
        ),
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *(options.tests or tests)],
        cwd=tree,
        env=variables,
        check=False,
    )
    found = [path.read_text() for path in sorted(reports.iterdir())]
    print(*found, f"{len(found)} reports from -fsanitize={flag}", sep="\n")
    sys.exit(done.returncode or bool(found))


if __name__ == "__main__":
    main()
