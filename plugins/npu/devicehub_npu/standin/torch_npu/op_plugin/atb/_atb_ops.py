"""Where torch_npu loads ATB's operators."""

from collections.abc import Callable
from typing import Any, NoReturn

from devicehub_npu import names

import torch_npu

#: Programs that have loaded ATB compare with these, even where they never call them.
_COMPARED = ("_npu_paged_attention", "_npu_paged_attention_get_workspace")
__getattr__ = names.getattr_for(__name__)


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"torch_npu.{name} is ATB's, which devicehub does not call. "
            "npu_fused_infer_attention_score also reads a paged cache."
        )

    return refuse


def _register_atb_extensions() -> None:
    for name in _COMPARED:
        if not hasattr(torch_npu, name):
            setattr(torch_npu, name, _refusal(name))
