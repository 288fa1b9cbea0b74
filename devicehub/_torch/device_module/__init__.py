"""``torch.<device>``: the part of ``torch.cuda`` that makes sense on every device."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from devicehub._torch.device_module import (
    amp,
    cards,
    graphed_callables,
    graphs,
    memory,
    random,
    streams,
    tensor_types,
)


def create(name: str) -> ModuleType:
    module = ModuleType(f"torch.{name}", __doc__)
    module.__spec__ = ModuleSpec(module.__name__, None, is_package=True)
    module.__path__ = []
    for part in (amp, cards, graphed_callables, graphs, memory, random, streams):
        vars(module).update({public: getattr(part, public) for public in part.__all__})
    for part in (amp, graphs, memory, random, streams):
        short = part.__name__.rpartition(".")[2]
        setattr(module, short, part)
        sys.modules[f"{module.__name__}.{short}"] = part
    vars(module)["default_generators"] = random.DefaultGenerators()
    vars(module)[f"{name.upper()}Graph"] = graphs.Graph
    vars(module).update(tensor_types.create(name))
    return module
