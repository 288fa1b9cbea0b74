"""torch_npu's environment variables and options for the allocator."""

from __future__ import annotations

import os
import warnings
from types import ModuleType

WITHOUT_EFFECT = {
    "pin_memory_expandable_segments": "pinned memory always comes from aclrtMallocHost",
    "pinned_mem_register": "pinned memory always comes from aclrtMallocHost",
    "base_addr_aligned_kb": "it aligns expandable segments, which the allocator does not use",
    "page_size": "CANN is always asked for its usual huge pages",
    "multi_stream_lazy_reclaim": "the allocator decides when to look at other streams' events",
    "release_lock_on_npumalloc": "the allocator never calls CANN under its lock",
    "throw_on_npumalloc_oom": "the allocator always frees its cache before it gives up",
}


class NPUPluggableAllocator:
    """Programs name this class in annotations, whether or not they use it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(
            "Formats and handles live in the blocks of devicehub's allocator, so a program cannot "
            "bring its own."
        )


def add_to(module: ModuleType) -> None:
    def read_environment() -> None:
        if os.environ.get("PYTORCH_NO_NPU_MEMORY_CACHING") == "1":
            module.caching_allocator_enable(False)
        try:
            if options := os.environ.get("PYTORCH_NPU_ALLOC_CONF"):
                module.memory._set_allocator_settings(options)
        except ValueError as error:
            # It only tunes, and was probably written for another release of torch_npu.
            warnings.warn(f"PYTORCH_NPU_ALLOC_CONF is ignored. {error}", stacklevel=1)

    module.memory.NPUPluggableAllocator = NPUPluggableAllocator
    module.memory.OPTIONS_WITHOUT_EFFECT.update(WITHOUT_EFFECT)
    # Programs set them after `import torch`, but before their first tensor.
    module._lazy_call(read_environment)
