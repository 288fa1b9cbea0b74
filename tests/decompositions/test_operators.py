"""The decompositions against the CPU, on torch's own samples, with only the primitive kernels."""

import functools
import math
import re
from dataclasses import replace

import pytest
import torch
from decompositions.comparing import outcome_of, with_gradients

import devicehub

pytestmark = pytest.mark.devices("primitives")

#: The primitives are for dense tensors, and the other two compile for CUDA.
LEFT_OUT = ("sparse", "jiterator", "triton")
#: The float32 operators that need a kernel beyond the primitives, or the CPU.
BEYOND_PRIMITIVES = {
    *("_ctc_loss", "_linalg_eigh", "_linalg_svd", "_upsample_bilinear2d_aa", "geqrf"),
    *("grid_sampler_2d", "grid_sampler_3d", "hash_tensor", "igamma", "igammac", "linalg_eig"),
    *("_histogramdd_bin_edges", "_histogramdd_from_bin_tensors", "linalg_ldl_factor_ex"),
    *("linalg_ldl_solve", "linalg_lstsq.out", "linalg_qr", "multilabel_margin_loss_forward"),
    *("special_airy_ai", "unique_dim", "unique_consecutive", "_linalg_eigvals"),
}


@pytest.fixture(autouse=True)
def every_refusal_binds(monkeypatch):
    """The suite lets a plugin take a dtype that the CPU merely lacks. A decomposition may not."""
    monkeypatch.setattr("devicehub.suite.run.case.NO_KERNEL", re.compile("(?!)"))


@functools.cache
def subjects():
    """Each with the dtypes that only CUDA has for it."""
    from torch.testing._internal.common_methods_invocations import op_db

    from devicehub.suite.samples import databases

    extra = {e.full_name: e.supported_dtypes("cuda") - e.supported_dtypes("cpu") for e in op_db}
    return [
        (subject, extra[subject.name])
        for subject in databases.subjects()
        if subject.source == "opinfo" and not any(word in subject.name for word in LEFT_OUT)
    ]


def samples(subject, dtype, count, gradients=False):
    torch.default_generator.manual_seed(0)
    every = list(subject.samples(dtype, gradients))
    return every[:: max(len(every) // count, 1) | 1][: count + 1]


def survey(device, cases):
    """Requires each (subject, sample) to pass or to need the CPU, and gives what needed it."""
    faults, fell_back = [], set()
    for subject, sample in cases:
        outcome = outcome_of(device, subject, sample)
        if refused := re.match(r"FallbackError: aten::(\S+)", outcome.message):
            fell_back.add(refused[1])
        elif not outcome.passed:
            faults.append(f"{subject.name}: {outcome.kind}: {outcome.message}")
    assert not faults, "\n".join(faults)
    return fell_back


def test_float32_forward_and_backward(device):
    cases = (
        (subject, replace(sample, function=with_gradients(sample.function)))
        for subject, _ in subjects()
        if torch.float32 in subject.dtypes
        for sample in samples(subject, torch.float32, 6, torch.float32 in subject.backward_dtypes)
    )
    with devicehub.routes() as routes:
        fell_back = survey(device, cases)
    assert not fell_back - BEYOND_PRIMITIVES
    assert len(routes.decomposed) >= 399, "the samples reach fewer decompositions than they did"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.bool], ids=str)
def test_other_dtypes_agree_or_are_refused_alike(device, dtype):
    def available(subject):
        try:
            return samples(subject, dtype, 1)
        except (RuntimeError, ValueError, TypeError, AssertionError, NotImplementedError):
            assert dtype not in subject.dtypes
            return []

    # The CPU's refusal is no rule for CUDA's dtypes. The suite's cuda.* cases judge their values.
    chosen = [subject for subject, only_on_cuda in subjects() if dtype not in only_on_cuda]
    survey(device, ((subject, sample) for subject in chosen for sample in available(subject)))


def test_invalid_calls_are_refused(device):
    cases = (
        (subject, sample)
        for subject, _ in subjects()
        for sample in subject.errors()
        if "out" not in sample.kwargs  # decompositions never see it
    )
    survey(device, cases)


EDGES = [0.0, -0.0, 1e-30, 1e-5, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.7, 30.0, 88.0, 1e10, math.inf]
EDGES = torch.tensor([*EDGES, *(-edge for edge in EDGES), math.nan])


def test_pointwise_operators_at_the_edges(device):
    def at_the_edges(subject):
        sample = samples(subject, torch.float32, 1)[0]
        if subject.elementwise == 1:
            return replace(sample, args=(EDGES, *sample.args[1:]))
        # For these the CPU takes as many steps as an argument is large.
        slow = re.search("polynomial|zeta|igamma", subject.name)
        edges = EDGES[EDGES.abs() < 8] if slow else EDGES
        return replace(sample, args=(edges[:, None], edges), kwargs={})

    chosen = [each for each, _ in subjects() if each.elementwise and torch.float32 in each.dtypes]
    survey(device, ((subject, at_the_edges(subject)) for subject in chosen))
