"""The runtime contract: what a device owes a program besides right operators.

A clause of the contract is one check of it: a function of the device, which raises if it fails.
"""

from __future__ import annotations

from devicehub.suite.contract import (
    allocator,
    cards,
    copies,
    formats,
    generator,
    process,
    saving,
    sharing,
    sparse,
    streams,
)
from devicehub.suite.contract.asserts import CLAUSES

PARTS = (allocator, cards, copies, formats, generator, process, saving, sharing, sparse, streams)


#: By subject, then by name.
SUBJECTS = {f"runtime.{p.__name__.rpartition('.')[2]}": CLAUSES[p.__name__] for p in PARTS}
