"""Rewrites the list of the torch functions that the architectures of the sweep call."""

import collections
import warnings
from pathlib import Path

import tiny
import torch
from torch.overrides import TorchFunctionMode

LIST = Path(__file__).parents[2] / "benchmarks" / "costs" / "called_by_models.txt"


class Names(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(function.__name__.strip("_"))
        return function(*args, **(kwargs or {}))


def called_by(name):
    """None if no tiny model of it runs."""
    for shrinking in range(len(tiny.SHRINKINGS)):
        try:
            model, inputs = tiny.build(name, shrinking)
            with torch.no_grad(), Names() as names:
                model(**inputs)
        except Exception:
            continue
        return names.seen
    return None


def main():
    tiny.transformers.logging.set_verbosity(tiny.transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    found = list(filter(None, map(called_by, tiny.names())))
    counts = collections.Counter(name for names in found for name in names)
    heading = (
        f"# How many of {len(found)} architectures of transformers {tiny.transformers.__version__} "
        "call each function.\n# tests/architectures/list_calls.py writes this file.\n"
    )
    LIST.write_text(heading + "".join(f"{name} {counts[name]}\n" for name in sorted(counts)))


if __name__ == "__main__":
    main()
