"""What the emulator is checked against, none of which is part of the project."""

import functools
import json
import os
import re
import subprocess
import sys

import processes
import pytest
from witness import unsummarised

WHEEL = processes.ROOT / ".witness"
HEADERS = WHEEL / "torch_npu/include/third_party/acl/inc"
SHARED = processes.ROOT.parent / "shared"

#: The release of CANN that the emulator poses as. The wheel is made for the newest.
RELEASE = ["9.1", *re.findall(r"cann=([\d.]+)", os.environ.get("DEVICEHUB_EMULATOR", ""))][-1]

needs_wheel = pytest.mark.skipif(
    not (WHEEL / "torch_npu").is_dir(), reason="the genuine torch_npu is not in .witness"
)
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")

# Dtypes that CANN's documents leave out, and that torch_npu passes in its everyday work.
UNDOCUMENTED_DTYPES = {
    ("aclnnFusedInferAttentionScoreV4", "softmaxLse"): {"FLOAT16", "BFLOAT16"},
    ("aclnnMinDim", "indices"): {"INT64"},
    ("aclnnInplaceUniformTensor", "seedTensor"): {"INT64"},
    ("aclnnInplaceUniformTensor", "offsetTensor"): {"INT64"},
    ("aclnnCumsum", "self"): {"BOOL"},
    ("aclnnIsFinite", "self"): {"BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8"},
}

# The same for all tensors of an operator and of its in-place twin, where CANN's source lists them.
ACCEPTED_BY_SOURCE = {
    **{
        name: {"BFLOAT16"}
        for name in ("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Erf", "Erfc")
    },
    **{name: {"DOUBLE"} for name in ("Elu", "LeakyRelu")},
    "AddRmsNormQuantV2": {"FLOAT16", "INT8"},
    "DynamicQuantV2": {"INT32"},
    "Sigmoid": {"DOUBLE", "INT8", "INT16", "INT32", "INT64", "UINT8"},
}


@functools.cache
def documents():
    return unsummarised.completed(json.loads((SHARED / "data" / "aclnn.json").read_text()))


def documented_dtypes(operator, parameter):
    """None where the documents do not say."""
    entry = documents()[operator]
    if listed := entry.get("dtypes", {}).get(parameter):
        disputed = entry.get("disputed_dtypes", ())
        return {*listed} - {*disputed}
    return None


def compile_errors(source, *options):
    """What the compiler says of C++ that includes CANN's headers, which the wheel has."""
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-w", *options]
    command += ["-I", HEADERS, "-I", HEADERS.parents[2], "-xc++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert done.stderr or not done.returncode, "the compiler failed without a word"
    return done.stderr


def emulate(*arguments, options=(), genuine=True, check=True, **variables):
    """Runs this Python under `devicehub emulate`, with the genuine torch_npu on its path."""
    paths = [WHEEL] * genuine + [processes.ROOT / "tests", processes.ROOT / "examples"]
    env = processes.environment(*paths, OMP_NUM_THREADS="1", **variables)
    command = ["emulate", *options, "--", sys.executable, *arguments]
    return processes.run_devicehub(*command, env=env, check=check)
