"""Fresh interpreters, and plugins that only they can see."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
TEST_PLUGINS = ROOT / "tests" / "plugins"


def declare_plugins(folder, **modules):
    """Make ``folder`` look as if a package with these plugins, name="module", were installed."""
    package = "plugins_" + "_".join(sorted(modules))[:60].replace("-", "_")
    info = Path(folder, f"{package}-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = [f"{name} = {module}\n" for name, module in modules.items()]
    (info / "entry_points.txt").write_text("".join(["[devicehub]\n", *lines]))


def environment(*paths, **variables):
    """This process's environment, with folders put first on PYTHONPATH."""
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*map(str, paths), *inherited]),
        **variables,
    }


@functools.cache
def _test_plugin_metadata():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    declare_plugins(folder, **{file.stem: file.stem for file in TEST_PLUGINS.glob("*.py")})
    return folder


def environment_with_test_plugins(**variables):
    """Each module in ``tests/plugins`` is then an installed plugin of the same name."""
    return environment(_test_plugin_metadata(), TEST_PLUGINS, **variables)


def run(*arguments, env=None, check=True, timeout=600, **options):
    """Run this Python with the given arguments. With ``check``, a failure shows its output."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=env,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert not (check and done.returncode), (
        f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    )
    return done


def run_code(code, **options):
    return run("-c", textwrap.dedent(code), **options)


def run_on(plugin, code, use=(), **options):
    """Runs code that has ``device``, ``devicehub``, ``pytest`` and ``torch``.

    ``use`` has the options of ``devicehub.use``, which is called before torch is imported.
    """
    start = f"import devicehub; device = devicehub.use({plugin!r}, **{dict(use)!r})"
    return run("-c", f"{start}; import pytest, torch\n{textwrap.dedent(code)}", **options)


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_devicehub(*arguments, **options):
    return run("-m", "devicehub", *arguments, **options)
