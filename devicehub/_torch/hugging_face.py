"""Libraries that look for devices once, and may have looked before the plugin was activated."""

from __future__ import annotations

import sys

from devicehub.plugin import ActivationError

#: Modules whose functions remember which devices there are.
DETECTORS = ("transformers.utils.import_utils", "accelerate.utils.imports")


def check_no_device_is_chosen(name: str) -> None:
    """accelerate, and so transformers' Trainer, picks one device for the whole process."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    chosen = getattr(state, "_shared_state", {})
    if (device := chosen.get("device")) is not None and not chosen.get("_cpu"):
        raise ActivationError(
            f"accelerate has already chosen the device {device}, and would go on using it. Call "
            f"devicehub.use({name!r}) before making an Accelerator or TrainingArguments, or start "
            f"the program with `devicehub run -d {name}`."
        )


def forget_detected_devices() -> None:
    for module in filter(None, map(sys.modules.get, DETECTORS)):
        for name, function in vars(module).items():
            if name.startswith("is_") and hasattr(function, "cache_clear"):
                function.cache_clear()
