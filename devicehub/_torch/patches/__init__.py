"""What torch decides by a device's name, or by a bare address, and offers no interface for.

docs/architecture.md lists each patch. None changes a call that does not touch the plugin's device.
"""

from __future__ import annotations

from devicehub._torch.patches import addresses, checkpoints, data_parallel, device_names, processes


def install(device_type: str) -> None:
    for part in (addresses, checkpoints, data_parallel, device_names, processes):
        part.install(device_type)
