"""``pytest --devicehub NAME``. Every pytest run loads this, so it imports no torch unless asked."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

import devicehub
from devicehub._core import activation, routing

if TYPE_CHECKING:
    import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devicehub")
    group.addoption("--devicehub", metavar="NAME", help="the device behind `devicehub_device`")
    group.addoption(
        "--devicehub-fallback",
        choices=("warn", "error", "allow"),
        help="what happens when an operator has to run on the CPU",
    )


def _activate(name: str | None, fallback: routing.Policy | None) -> None:
    try:
        if name:
            devicehub.use(name, fallback=fallback)
    except devicehub.ActivationError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import torch, and with it a backend that would take the device slot."""
    options = early_config.known_args_namespace
    _activate(options.devicehub, options.devicehub_fallback)


def pytest_report_header() -> list[str]:
    plugin = activation.active()
    if plugin is None:
        return []
    status = plugin.status
    return [f"devicehub: {plugin.name}{' (emulated)' * status.emulated}, {status.summary}"]


@pytest.fixture(scope="session")
def devicehub_device() -> torch.device:
    """The device named by ``--devicehub`` or ``$DEVICEHUB_DEVICE``. Without one, tests skip."""
    if activation.active() is None and not os.environ.get("DEVICEHUB_DEVICE"):
        pytest.skip("needs a device: pass --devicehub NAME")
    return devicehub.use()
