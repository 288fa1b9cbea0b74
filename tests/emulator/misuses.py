"""Misuses of CANN's C interface, and their sound twins. As a script, prints what each one raises.

A case's docstring is a pattern for its error, and a case without one must raise nothing.
"""

import contextlib
import ctypes
import json
import random

import numpy as np
from emulator.client import CannError, Tensor, call, launch, make, new_stream, order, start


def negate(x, stream):
    launch("aclnnNeg", x, Tensor(x.shape), stream=stream)


def zero(x, stream):
    launch("aclnnInplaceZero", x, stream=stream)


def view(x, shape, strides, offset):
    return Tensor(shape, storage=x.storage, strides=strides, offset=offset, address=x.address)


@contextlib.contextmanager
def captured(stream):
    model = ctypes.c_void_p()
    call("aclmdlRICaptureBegin", stream, 0)
    try:
        yield model
    finally:
        call("aclmdlRICaptureEnd", stream, ctypes.byref(model))


def upload(x, stream):
    pinned = make("aclrtMallocHost", x.bytes)
    call("aclrtMemcpyAsync", x.address, x.bytes, pinned, x.bytes, 1, stream)
    return pinned


# In each case, aclnnInplaceOne has just been given x on stream a.


def case_read_on_another_stream(x, a, b):
    r"race: aclnnNeg on stream \d+ reads .* aclnnInplaceOne on stream \d+ writes"
    negate(x, b)


def case_read_on_the_host(x, a, b):
    r"race: aclrtMemcpy on the host reads .* aclnnInplaceOne"
    x.peek()


def case_write_before_a_read_is_over(x, a, b):
    r"race: aclnnInplaceZero .* writes .* aclnnNeg .* reads.*record_stream"
    order(a, b), negate(x, b), zero(x, a)


def case_ordered_by_an_event(x, a, b):
    order(a, b), negate(x, b)


def case_ordered_through_a_third_stream(x, a, b):
    order(a, None), order(None, b), negate(x, b)


def case_ordered_by_the_host(x, a, b):
    call("aclrtSynchronizeStream", a), negate(x, b), x.peek()


def case_views_race_exactly_when_they_share_an_element(x, a, b):
    draw, outcomes = random.Random(0), []
    x = Tensor([256])
    for _ in range(300):
        views, elements = [], []
        for _ in range(2):
            shape = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
            strides, offset = [draw.randint(0, 17) for _ in shape], draw.randint(0, 20)
            views.append(view(x, shape, strides, offset))
            elements.append({offset + np.dot(index, strides) for index in np.ndindex(*shape)})
        negate(views[0], a)
        try:
            zero(views[1], b)
            raced = False
        except CannError as error:
            raced = "race" in str(error)
        outcomes.append(raced)
        assert raced == bool(elements[0] & elements[1]), elements
        # torch's kernels refuse to write a view that overlaps itself.
        with contextlib.suppress(CannError):
            call("aclrtSynchronizeDevice")
    assert 50 < sum(outcomes) < 250


def case_free_while_in_use(x, a, b):
    r"aclrtFree on the host .* aclnnInplaceOne .* use after free"
    call("aclrtFree", x.address)


def case_use_after_free_and_a_new_allocation(x, a, b):
    r"use after free: aclnnNeg on stream \d+ reads .* aclnnInplaceOne wrote there last"
    x.read(), call("aclrtFree", x.address), Tensor(x.shape), negate(x, a)


def case_second_free(x, a, b):
    r"not the start of a live device allocation"
    x.read(), call("aclrtFree", x.address), call("aclrtFree", x.address)


def case_operator_out_of_bounds(x, a, b):
    r"out of bounds: aclnnNeg .* reads the 400 bytes .* ends after 64; aclnnInplaceOne wrote"
    negate(Tensor([100], address=x.address), a)


def case_copy_out_of_bounds(x, a, b):
    r"out of bounds: aclrtMemcpy uses .* aclnnInplaceOne wrote"
    Tensor([100], address=x.address).read()


def case_host_changes_an_upload(x, a, b):
    r"race: the host wrote pinned memory .* aclrtMemcpyAsync reads"
    ctypes.memset(upload(x, a), 0, 1), x.read()


def case_download_then_upload_of_one_buffer(x, a, b):
    pinned = upload(Tensor(x.shape), a)
    call("aclrtMemcpyAsync", pinned, x.bytes, x.address, x.bytes, 2, a)
    call("aclrtMemcpyAsync", x.address, x.bytes, pinned, x.bytes, 1, a)
    assert x.read().tolist() == [1] * 4


def case_race_within_a_capture(x, a, b):
    r"race: aclnnNeg on stream \d+ reads .* aclnnInplaceZero"
    with captured(a):
        try:
            order(a, b), zero(x, a), negate(x, b)
        finally:
            order(b, a)


def case_ordered_capture(x, a, b):
    with captured(a) as graph:
        zero(x, a), order(a, b), negate(x, b), order(b, a), zero(x, a)
    call("aclmdlRIExecuteAsync", graph, a)


def case_replay_races_with_a_launch(x, a, b):
    r"race: aclnnNeg in a graph on stream \d+ reads .* aclnnInplaceOne on"
    with captured(b) as graph:
        negate(x, b)
    call("aclmdlRIExecuteAsync", graph, b)


def case_launch_races_with_a_replay(x, a, b):
    r"race: aclnnInplaceZero on .* aclnnNeg in a graph"
    with captured(b) as graph:
        negate(x, b)
    order(a, b), call("aclmdlRIExecuteAsync", graph, b), zero(x, a)


def case_replay_after_free(x, a, b):
    r"use after free: aclnnNeg in a graph .* aclnnInplaceOne wrote there last"
    with captured(b) as graph:
        negate(x, b)
    x.read(), call("aclrtFree", x.address), call("aclmdlRIExecuteAsync", graph, b)


CASES = {name: case for name, case in vars().copy().items() if name.startswith("case_")}

if __name__ == "__main__":
    start()
    errors = {}
    for name, case in CASES.items():
        x, streams = Tensor([4]), [new_stream() for _ in range(2)]
        launch("aclnnInplaceOne", x, stream=streams[0])
        try:
            case(x, *streams)
            call("aclrtSynchronizeDevice")
        except (AssertionError, CannError) as error:
            errors[name] = repr(error)
    print(json.dumps(errors))
