"""The commands put this folder on PYTHONPATH, so child processes run it too."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _watch() -> None:
    from pathlib import Path

    from devicehub.parity.launched import watch_until_exit

    watch_until_exit(Path(os.environ["DEVICEHUB_PARITY"]))


try:
    _run_shadowed_sitecustomize()
finally:
    # A child may be some other Python, such as a system tool, that has no devicehub.
    if importlib.util.find_spec("devicehub"):
        from devicehub._core import startup

        startup.arm(_watch if "DEVICEHUB_PARITY" in os.environ else None)
