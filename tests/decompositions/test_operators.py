"""The decompositions against the CPU, on torch's own samples, with only the primitive kernels."""

import functools
import math

import pytest
import torch
from decompositions.comparing import fault, with_gradients

import devicehub
from devicehub._core.routing import FallbackError

pytestmark = pytest.mark.devices("primitives")

#: Results that are random or uninitialized, and arguments that the comparison cannot move.
NOT_COMPARABLE = (
    *("empty", "resize", "rand", "bernoulli", "multinomial", "uniform", "cauchy", "geometric"),
    *("dropout", "rrelu", "lowrank", "fractional", "attention", "sparse", "tensor_split"),
    *("jiterator", "triton", "partial_views"),
)
RANDOM = ("normal", "log_normal", "exponential")
#: The float32 operators that need a kernel beyond the primitives, or the CPU.
BEYOND_PRIMITIVES = {
    *("_ctc_loss", "_linalg_eigh", "_linalg_svd", "_upsample_bilinear2d_aa", "geqrf"),
    *("grid_sampler_2d", "grid_sampler_3d", "hash_tensor", "igamma", "igammac", "linalg_eig"),
    *("_histogramdd_bin_edges", "_histogramdd_from_bin_tensors", "linalg_ldl_factor_ex"),
    *("linalg_ldl_solve", "linalg_lstsq.out", "linalg_qr", "multilabel_margin_loss_forward"),
    *("special_airy_ai", "unique_dim", "unique_consecutive", "_linalg_eigvals"),
}


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        entry
        for entry in op_db
        if entry.name not in RANDOM and not any(word in entry.full_name for word in NOT_COMPARABLE)
    ]


def samples(entry, dtype, count, gradients=False):
    torch.default_generator.manual_seed(0)
    # Not through sample_inputs and error_inputs, which inspect the whole stack for each entry.
    every = list(entry.sample_inputs_func(entry, "cpu", dtype, gradients))
    return every[:: max(len(every) // count, 1) | 1][: count + 1]


def survey(device, calls):
    """The faults in calls of (entry, function, sample), and the operators that fell back."""
    faults, fell_back = [], set()
    for entry, function, sample in calls:
        try:
            arguments = sample.input, *sample.args
            if found := fault(device, function, *arguments, name=entry.name, kwargs=sample.kwargs):
                faults.append(f"{entry.full_name}: {found}")
        except FallbackError as error:
            fell_back.add(str(error).split()[0].removeprefix("aten::"))
    return faults, fell_back


def test_float32_forward_and_backward(device):
    calls = (
        (entry, with_gradients(entry.op), sample)
        for entry in entries()
        if torch.float32 in entry.supported_dtypes("cpu")
        for sample in samples(entry, torch.float32, 6, entry.supports_autograd)
    )
    with devicehub.routes() as routes:
        faults, fell_back = survey(device, calls)
    assert not faults, "\n".join(faults)
    assert not fell_back - BEYOND_PRIMITIVES
    assert len(routes.decomposed) > 300, "the samples no longer reach most decompositions"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.bool], ids=str)
def test_other_dtypes_agree_or_are_refused_alike(device, dtype):
    def available(entry):
        try:
            return samples(entry, dtype, 1)
        except (RuntimeError, ValueError, TypeError, AssertionError, NotImplementedError):
            assert dtype not in entry.supported_dtypes("cpu")
            return []

    def only_on_cuda(entry):
        """The CPU's refusal is no rule for these. The suite's cuda.* cases judge their values."""
        return dtype in entry.supported_dtypes("cuda") - entry.supported_dtypes("cpu")

    chosen = [entry for entry in entries() if not only_on_cuda(entry)]
    calls = ((entry, entry.op, sample) for entry in chosen for sample in available(entry))
    faults, _ = survey(device, calls)
    assert not faults, "\n".join(faults)


def test_invalid_calls_are_refused(device):
    calls = (
        (entry, entry.op, error.sample_input)
        for entry in entries()
        if entry.error_inputs_func
        for error in entry.error_inputs_func(entry, "cpu")
        if "out" not in error.sample_input.kwargs  # decompositions never see it
    )
    faults, _ = survey(device, calls)
    assert not faults, "\n".join(faults)


EDGES = [0.0, -0.0, 1e-30, 1e-5, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.7, 30.0, 88.0, 1e10, math.inf]
EDGES = torch.tensor([*EDGES, *(-edge for edge in EDGES), math.nan])


def test_pointwise_operators_at_the_edges(device):
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo

    def calls():
        for entry in entries():
            if torch.float32 not in entry.supported_dtypes("cpu"):
                continue
            if isinstance(entry, UnaryUfuncInfo):
                (sample,) = samples(entry, torch.float32, 1)[:1]
                yield entry, entry.op, SampleInput(EDGES, *sample.args, **sample.kwargs)
            elif isinstance(entry, BinaryUfuncInfo):
                # For these the CPU takes as many steps as an argument is large.
                slow = "polynomial" in entry.name or entry.name in (
                    "special.zeta",
                    "igamma",
                    "igammac",
                )
                edges = EDGES[EDGES.abs() < 8] if slow else EDGES
                yield entry, entry.op, SampleInput(edges[:, None], edges)

    faults, _ = survey(device, calls())
    assert not faults, "\n".join(faults)
