"""Runs ``lightning_checks``, which only the ranks import."""

import re
from pathlib import Path

import pytest
from distributed import ranks
from processes import run_code

SOURCE = Path(__file__).with_name("lightning_checks.py")
CHECKS = re.findall(r"^def (check_\w+)", SOURCE.read_text(), re.M)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return ranks.Launch(f"ecosystem.{SOURCE.stem}", CHECKS, tmp_path_factory, "npu", size=2)


@pytest.mark.parametrize("check", CHECKS)
def test_it_trains_on_the_device(launch, check):
    launch.assert_passed(check)


def test_activation_does_not_import_it():
    code = "import devicehub, sys; devicehub.use('cpu_ref'); print(*sys.modules)"
    assert {name for name in run_code(code).stdout.split() if name.startswith("lightning")} == set()
