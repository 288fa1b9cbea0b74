"""Graph capture and replay."""

from ctypes import byref, c_void_p

import pytest
from emulator.client import CannError, Tensor, call, launch, make, order


@pytest.fixture
def stream():
    return make("aclrtCreateStream")


def end(stream):
    model = c_void_p()
    call("aclmdlRICaptureEnd", stream, byref(model))
    return model


def test_captured_work_runs_at_each_replay_and_not_before(stream):
    x, side = Tensor.of([1]), make("aclrtCreateStream")
    call("aclmdlRICaptureBegin", stream, 0)
    launch("aclnnInplaceMuls", x, 2, stream=stream)
    order(stream, side)
    launch("aclnnInplaceAdds", x, 1, 1, stream=side)
    order(side, stream)
    model = end(stream)
    assert x.read() == 1
    for _ in range(2):
        call("aclmdlRIExecuteAsync", model, None)
    assert x.read() == 7
    call("aclmdlRIDestroy", model)
    with pytest.raises(CannError, match="destroyed"):
        call("aclmdlRIExecuteAsync", model, None)


def test_a_stream_must_join_back(stream):
    x, side = Tensor([1]), make("aclrtCreateStream")
    call("aclmdlRICaptureBegin", stream, 0)
    order(stream, side)
    launch("aclnnInplaceZero", x, stream=side)
    with pytest.raises(CannError, match=r"^107025"):
        end(stream)


@pytest.mark.parametrize("illegal", [Tensor.read, Tensor.peek], ids=["wait", "blocking copy"])
def test_an_illegal_call_spoils_the_capture(stream, illegal):
    x = Tensor([1])
    call("aclmdlRICaptureBegin", stream, 0)
    with pytest.raises(CannError, match="capture"):
        illegal(x)
    with pytest.raises(CannError, match="spoilt"):
        end(stream)


def test_the_default_stream_cannot_be_captured():
    with pytest.raises(CannError, match="default stream"):
        call("aclmdlRICaptureBegin", None, 0)
