"""The reference: a more precise run of a call, against which every device is judged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from devicehub import registry
from devicehub.plugin import ActivationError

Reference = Callable[[Any, tuple[Any, ...], Mapping[str, Any]], Any]


@functools.cache
def find_reference(name: str = registry.DEFAULT_REFERENCE) -> Reference:
    with registry.blaming(name, "devicehub_reference"):
        reference: Reference | None = registry.load(name).devicehub_reference()
    if reference is None:
        raise ActivationError(
            f"The plugin {name!r} cannot be the reference, as it lacks the hook "
            f"devicehub_reference. The default is {registry.DEFAULT_REFERENCE!r}."
        )
    return reference
