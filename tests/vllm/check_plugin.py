"""The same programs on our own plugin, which takes the place of Huawei's wheel."""

import pytest

from . import models
from .check import CASES, EAGER, REPLAY, UPDATE, Case, generate, reference  # noqa: F401

LAUNCHER = "devicehub run -d npu --fallback error --"
# vLLM runs SmolLM2 through transformers, and Qwen3 through vllm-ascend's own layers.
OURS = CASES | {"smollm2": Case("smollm2", EAGER, ())}


@pytest.mark.parametrize("name", OURS)
def test_the_plugin_generates_the_cpus_tokens(name, reference, tmp_path):  # noqa: F811
    case = OURS[name]
    if REPLAY in case.calls:
        # vLLM's warm-up has a race, which the sanitizer then meets: see docs/cann.md.
        case = case._replace(emulator="order=late")
    calls = generate(case, reference(case.model), tmp_path, LAUNCHER)
    # The wheel never rebinds an executor, so that call shows which of the two has run.
    shared = {REPLAY, UPDATE, "HcclAllReduce"}.intersection(case.calls)
    for call in ("aclSetTensorAddr", "aclnnScatterPaKvCache", *shared):
        assert calls[call] >= models.NEW_TOKENS - 1, (call, calls)
