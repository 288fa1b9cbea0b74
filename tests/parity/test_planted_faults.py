"""The shared suite's faulty plugins, under a network: the right operator, line and script."""

import json
from pathlib import Path

import faulty
import pytest
from processes import run

#: Each fault in a kernel's values, and a part of the line that meets it first.
LINES = {
    "ignored_stride": "F.elu(",
    "ignored_offset": "torch.tanh(",
    "ignored_broadcast": "torch.maximum(",
    "ignored_channels_last": "self.stem(",
    "ignored_alpha": "torch.sub(",
    "ignored_format": "weight.erf(",
    "lost_strided_write": "addcdiv_(",
    "overrun": "torch.sigmoid(",
    "clobbered_input": "F.log_softmax(",
    "half_accumulation": "self.shrink(",
    "truncated_mantissa": "self.embed(",
    "narrowed_double": ".exp()",
    "narrowed_integers": ".cumsum(",
    "swallowed_nan": "F.relu(",
    "unstable_softmax": "torch.softmax(",
    "row_limit": "F.silu(",
    "unbiased_variance": "self.norm(",
    "lost_causal_flag": "F.scaled_dot_product_attention(",
    "ignored_broadcast_mask": "F.scaled_dot_product_attention(",
    "wrong_gradient": "F.gelu(",
    "accepted_bad_index": ".gather(",
}


@pytest.fixture(scope="module")
def found():
    hunts = Path(__file__).with_name("hunts.py")
    return json.loads(run(hunts, *LINES, env=faulty.environment(OMP_NUM_THREADS="1")).stdout)


def test_no_fault_that_the_network_shows_is_left_out():
    shown = {name for name, fault in faulty.FAULTS.items() if fault.example is not None}
    assert shown <= LINES.keys()


@pytest.mark.parametrize("name", LINES)
def test_traced_and_reproduced(found, name):
    hunt = found[name]
    family = faulty.FAULTS[name].op.partition(".")[0]
    assert str(hunt["op"]).partition(".")[0].removesuffix("_") == family
    assert LINES[name] in hunt["source"]
    assert hunt["passes"] == [False, True], hunt["script"]
    assert len(hunt["script"]) < 3000
