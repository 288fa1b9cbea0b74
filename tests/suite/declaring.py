"""A faulty plugin whose declarations to the suite a test writes to a JSON file."""

import json
import os
from pathlib import Path

import faulty

from devicehub.plugin import Conformance, Status, hookimpl

declared = json.loads(Path(os.environ["DECLARATIONS"]).read_text())
_base = getattr(faulty, declared.get("fault", "ignored_offset"))
devicehub_device = _base.devicehub_device
devicehub_allocator = _base.devicehub_allocator
devicehub_kernels = _base.devicehub_kernels


@hookimpl
def devicehub_status():
    return Status(True, "a made-up card", emulated=declared.get("emulated", False))


@hookimpl
def devicehub_conformance():
    import torch

    dtypes = declared.get("dtypes")
    return Conformance(
        dtypes and [getattr(torch, dtype) for dtype in dtypes],
        declared.get("precision", {}),
        declared.get("expected_failures"),
    )
