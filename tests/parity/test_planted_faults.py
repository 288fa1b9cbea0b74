"""The shared suite's faulty plugins, under a network: the right operator, line and script."""

import json
from pathlib import Path

import faulty
import pytest
from processes import run

#: Each fault, and a part of the line that meets it first.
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
    "stuck_generator": ".uniform_(",
    "skewed_normal": ".normal_(",
    "crash": "angles.cos(",
    "hang": "angles.sin(",
    "missing_stream_wait": "features + features",
    "early_download": "brightened.cpu(",
    "hasty_upload": "staged.copy_(",
}
#: A fault of the runtime belongs to the call that comes too early.
TOO_EARLY = {
    "missing_stream_wait": "aten::add",
    "early_download": "aten::_to_copy",
    "hasty_upload": "aten::copy",
}


@pytest.fixture(scope="module")
def found():
    hunts = Path(__file__).with_name("hunts.py")
    environment = faulty.environment(OMP_NUM_THREADS="1")
    return json.loads(run(hunts, *LINES, *faulty.SOUND, env=environment).stdout)


def test_no_fault_is_left_out():
    assert faulty.FAULTS.keys() == LINES.keys()


@pytest.mark.parametrize("name", faulty.SOUND)
def test_no_alarm_without_the_fault(found, name):
    assert found[name] == {"op": None}


@pytest.mark.parametrize("name", LINES)
def test_traced_and_reproduced(found, name):
    hunt = found[name]
    family = (faulty.FAULTS[name].op or TOO_EARLY[name]).partition(".")[0]
    assert str(hunt["op"]).partition(".")[0].removesuffix("_") == family.removesuffix("_")
    assert LINES[name] in hunt["source"]
    assert hunt["passes"] == [False, True], hunt["script"]
    assert len(hunt["script"]) < (8000 if name in ("crash", "hang") else 3000)  # Not shrunk.
