import sys

import pytest
import torch


@pytest.fixture
def graphed(device):
    """The plugin's module, with nothing compiled yet and no fault planted."""
    torch.compiler.reset()
    module = sys.modules["graphed"]
    yield module
    for planted in (module.faults, module.declines, module.compiled):
        planted.clear()
