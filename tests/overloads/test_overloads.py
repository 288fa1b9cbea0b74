"""Every overload that a kernel, a shape rule or a decomposition serves is reached by a compared
case, and so is each of its in-place and ``out=`` variants.
"""

import itertools
import re
import warnings
from pathlib import Path

import pytest
import torch
import yaml

import devicehub

#: All but their first result is for the backward alone, and partly unwritten on the CPU.
WITH_SCRATCH = re.compile(r"aten::(_ctc_loss|_embedding_bag(_forward_only)?)(\..*)?")
#: torch has no kernel that takes a nested destination.
UNCALLABLE = {"aten::_nested_tensor_from_mask.out"}
#: The core calls these only where the plugin has a kernel, as npu does.
NEEDS_A_KERNEL = re.compile(r"aten::(_fused_rms_norm|_thnn_fused_lstm_cell.*)|devicehub::.*")


def first_result(function):
    def run(*args, **kwargs):
        own = {name: x.clone() if torch.is_tensor(x) else x for name, x in kwargs.items()}
        return function(*args, **own)[0]

    return run


@pytest.mark.devices("npu", "primitives")
def test_each_served_overload_is_compared(device):
    from overloads import derived, written

    from devicehub import _bridge, decompositions
    from devicehub.suite.run.case import Case, Target
    from devicehub.suite.run.placement import Placement
    from devicehub.suite.samples import cuda_calls
    from devicehub.suite.samples.sample import Sample, Subject

    devicehub.use(fallback="allow")
    warnings.simplefilter("ignore")
    decompositions.load()
    served = set(_bridge.served_operators([*decompositions.DENSE, *decompositions.CUDA]))
    served -= UNCALLABLE
    if device.type != "npu":
        served = set(itertools.filterfalse(NEEDS_A_KERNEL.fullmatch, served))
    target, subject = Target(device, {}, lambda _: None), Subject("", "extra", None, ())
    faults, reached = [], set()

    def compare(name, call):
        with devicehub.routes() as routes:
            outcome = Case(target, subject, call).outcome()
        if outcome and outcome.failed:
            faults.append(f"{name}: {outcome.kind}: {outcome.message}")
        elif outcome and outcome.passed and outcome.kind != "error":
            reached.update(routes.native, routes.decomposed, routes.fallback, [name])

    cases = written.calls() + (written.vendor_calls() if device.type == "npu" else [])
    for each in cuda_calls.subjects():
        if not each.name.endswith(("16", "32", "64", "bool")):
            cases += itertools.islice(each.samples(each.dtypes[0], False), 8)
    cases += written.cuda_backward_calls(cuda_calls.subjects())
    recorder = derived.Recorder()
    for number, call in enumerate(cases):
        compare(f"written case {number}", call)
        placed = Placement(call, device)
        with recorder:
            placed.run()

    own, torchs = recorder.families(), derived.record_torchs_samples()
    for name in sorted(served):
        op = derived.overload_named(name)
        family = derived.family(op)
        known = own[family] if "batch_norm_legit" in name else torchs[family] + own[family]
        for function, args, kwargs in derived.calls_of(op, known, device):
            function = first_result(function) if WITH_SCRATCH.fullmatch(name) else function
            compare(
                name,
                Sample(
                    function, args, kwargs, name=op.overloadpacket.__name__, refusal_binds=False
                ),
            )

    assert not faults, "\n".join(faults)
    assert len(served) > 1000
    assert not served - reached, f"no compared case reaches {sorted(served - reached)}"


#: The operators that only CUDA has, and that the core does not define, with the reason.
LEFT_OUT = {
    r".*(cudnn|miopen|cslt|triton|semi_structured|mixed_dtypes_linear).*": "a vendor's library",
    r"_philox_.*|_fill_mem_eff_dropout_mask_": "they give the bits of CUDA's own generator",
    r"_scaled_grouped_mm.*|.*\.quantized": "they need float8 arithmetic",
    r"_(flash|efficient)_attention_.*": "CUDA's kernels beneath the attention operators",
    r"_thnn_fused_gru_cell_backward|batch_norm_gather_stats": "nothing in torch calls them here",
}


def test_what_only_cuda_has_is_defined_or_left_out_with_a_reason(device):
    import torchgen

    from devicehub import _bridge, decompositions

    decompositions.load()
    defined = set(_bridge.served_operators(list(decompositions.DENSE)))
    defined |= set(torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"))
    file = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    missing = []
    for entry in yaml.load(file.read_text(), yaml.CSafeLoader):
        keys = {key for keys in entry.get("dispatch", ()) for key in keys.split(", ")}
        name = entry["func"].partition("(")[0]
        if "CUDA" in keys and not any(key.startswith(("CPU", "Composite")) for key in keys):
            missing += [name] * (f"aten::{name}" not in defined)
    assert not [name for name in missing if not any(re.fullmatch(each, name) for each in LEFT_OUT)]
    assert all(any(re.fullmatch(each, name) for name in missing) for each in LEFT_OUT)
