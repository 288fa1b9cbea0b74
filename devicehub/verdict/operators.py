"""What parity knows about each operator: whether and how its calls can be checked."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from devicehub.verdict import portable

#: Operators that compute nothing, or whose results are not defined.
NO_VALUES = re.compile(
    r"aten::(_?(new_)?empty\w*|_?resize\w*|set_|_unsafe_view|record_stream|_pin_memory|from_file"
    r"|_efficientzerotensor|_sparse_\w*tensor\w*|_n?nz|_coalesced_)|(prim|profiler)::.*"
)
#: A second run of these would wait for the other processes.
COLLECTIVE = re.compile(r"\w*(c10d|symm_mem|dtensor)\w*::.*")
RETURN_NUMBERS = ("aten::_local_scalar_dense", "aten::equal", "aten::allclose")

PORTABLE: dict[str, Callable[..., Any]] = {
    r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*": portable.attention,
    r"(cudnn|miopen)_batch_norm": portable.batch_norm,
    r"(native_|cudnn_|miopen_)?batch_norm_backward": portable.batch_norm_backward,
    r"matmul_backward": portable.matmul_backward,
    r"linear_backward": portable.linear_backward,
    r"_softmax": portable.softmax,
    r"_log_softmax": portable.log_softmax,
    r"log_sigmoid_backward": portable.log_sigmoid_backward,
    r"_thnn_fused_lstm_cell": portable.lstm_cell,
    r"_thnn_fused_lstm_cell_backward_impl": portable.lstm_cell_backward,
    r"_thnn_fused_gru_cell": portable.gru_cell,
}
#: How many leading results are public. The rest are saved for backward, in the device's own way.
PUBLIC_RESULTS = {
    r"_scaled_dot_product_\w+(?<!backward)|(native|_native|cudnn|miopen|)_batch_norm"
    r"(_legit|_legit_no_training|_with_update|_no_update)?|_embedding_bag(_forward_only)?|_ctc_loss"
    r"|log_sigmoid_forward|multilabel_margin_loss_forward|_thnn_fused_gru_cell"
    r"|_linalg_(solve_ex|det)": 1,
    r"_thnn_fused_lstm_cell|_linalg_slogdet": 2,
    r"_scaled_dot_product_\w+_backward|mkldnn_rnn_layer": 3,
}
#: Their statistics are half precision on the CPU and float32 elsewhere.
FREE_STATISTICS = re.compile(r"native_(layer|group)_norm|_fused_rms_norm|_weight_norm_interface")
#: Arguments that switch a random operator's randomness off when they are zero.
CHANCES = ("dropout_p", "dropout", "train", "training")


def _look_up(table: Mapping[str, Any], name: str) -> Any:
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


class Operator:
    def __init__(self, overload: torch._ops.OpOverload) -> None:
        schema = overload._schema
        self.overload = overload
        self.name: str = overload.name()
        self.family: str = schema.name
        self.builtin = overload.namespace == "aten"
        self.parameters = [argument.name for argument in schema.arguments]
        self._defaults = {a.name: a.default_value for a in schema.arguments}
        short = self.family.removeprefix("aten::")

        self.written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        self.has_out = any(a.is_out for a in schema.arguments)
        if "batch_norm" in short and "backward" not in short:
            self.written |= {"running_mean", "running_var"}  # The schema does not say so.
        returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.computes = bool(
            (returns_tensors or self.written or self.family in RETURN_NUMBERS)
            and not (overload.is_view or torch.Tag.inplace_view in overload.tags)
            and not NO_VALUES.fullmatch(self.family)
        )
        self.collective = bool(COLLECTIVE.fullmatch(self.family))
        #: TorchScript's own operators, among them some that touch files, are not.
        self.dispatched = torch._C._dispatch_has_kernel(self.name)
        self.composite = self.has_kernel("CompositeImplicitAutograd")
        self.pointwise = torch.Tag.pointwise in overload.tags or bool(
            re.fullmatch(r"_foreach_(?!norm|max|powsum)\w+|_to_copy|copy_|cat|fill_", short)
        )
        self.portable = None if self.has_out else _look_up(PORTABLE, short)
        self.trusts_forward = self.portable in (portable.attention, portable.batch_norm_backward)
        self.public_results: int | None = _look_up(PUBLIC_RESULTS, short)
        self.free_statistics = bool(FREE_STATISTICS.fullmatch(short))
        self._seeded = torch.Tag.nondeterministic_seeded in overload.tags

    @functools.cache  # noqa: B019 - operators live as long as the process.
    def has_kernel(self, key: str) -> bool:
        return self.dispatched and (torch._C._dispatch_has_kernel_for_dispatch_key(self.name, key))

    def out_forms(self) -> list[Operator]:
        schemas = torch._C._jit_get_schemas_for_operator(self.family.removesuffix("_"))
        forms = (find(f"{schema.name}.{schema.overload_name or 'default'}") for schema in schemas)
        return [form for form in forms if form and form.has_out]

    def named(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}

    def writes(self, argument: str) -> bool:
        """Whether the operator may write to ``"self"``, or to ``"tensors[2]"``."""
        return argument.partition("[")[0] in self.written

    def is_random(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        """Whether the result depends on chance; attention's backward replays its dropout."""
        if not self._seeded and "dropout_p" not in self._defaults:
            return False
        named = self.named(args, kwargs)
        return all(named[name] is None or named[name] for name in CHANCES if name in named)

    def longest_sum(self, named: Mapping[str, Any]) -> int | None:
        """How many terms are behind one element, where the judge would guess badly."""
        if self.pointwise:
            return 1
        if self.builtin and re.search("convolution|batch_norm", self.family):
            tensors = [t for t in named.values() if isinstance(t, torch.Tensor) and t.dim() > 1]
            return max((t.numel() // max(t.shape[1], 1) for t in tensors), default=None)
        return None

    def unwanted_results(self, named: Mapping[str, Any], results: list[Any]) -> set[int]:
        """Results that were not asked for, or that a device keeps in a form of its own."""
        mask = named.get("output_mask") or named.get("grad_input_mask") or ()
        if self.family == "aten::matmul_backward":
            mask = named["mask"]
        unwanted = {position for position, wanted in enumerate(mask) if not wanted}
        if self.family.startswith("aten::nll_loss") and named["reduction"] == 0:
            unwanted.add(1)
        if "max_pool" in self.family and len(results) == 2 and results[1].dtype.itemsize == 1:
            unwanted.add(1)  # A bit mask in place of indices.
        if "unique" in self.family:
            extras = enumerate(("return_inverse", "return_counts"), 1)
            unwanted |= {position for position, flag in extras if not named.get(flag)}
        return unwanted


describe = functools.cache(Operator)


def find(name: str) -> Operator | None:
    """The operator called ``"aten::add.Tensor"``, if this process has it."""
    if not (match := re.fullmatch(r"(\w+)::(\w+)(?:\.(\w+))?", name, re.ASCII)):
        return None
    found: Any = torch.ops
    for part in (match[1], match[2], match[3] or "default"):
        found = getattr(found, part, None)
    return describe(found) if isinstance(found, torch._ops.OpOverload) else None
