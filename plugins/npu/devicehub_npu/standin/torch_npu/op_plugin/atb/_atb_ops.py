"""Where torch_npu loads ATB's operators."""

from devicehub_npu import names

__getattr__ = names.getattr_for(__name__)


def _register_atb_extensions() -> None:
    """Those that the stand-in has are composites, which activation has registered."""
