"""Calls of the serving operators, each beside a plain computation of what it should give.

Every ``*_cases.py`` in this folder has a list ``CASES``. ``test_operators.py`` runs them on the
stand-in, and ``tests/witness`` with the genuine torch_npu too.
"""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    name: str
    #: Gets the module torch_npu and the arguments. It returns the results that torch_npu defines,
    #: and any tensor that the operator writes to.
    call: Callable
    #: Gets the arguments on the CPU, and uses nothing of torch_npu's or of the plugin's.
    plain: Callable
    arguments: tuple


@functools.cache
def every_case():
    files = sorted(Path(__file__).parent.glob("*_cases.py"))
    modules = [importlib.import_module(f"serving.{file.stem}") for file in files]
    return [case for module in modules for case in module.CASES]
