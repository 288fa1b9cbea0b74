"""Fault injection, and the sanitizer."""

import contextlib

import pytest
from emulator.client import CannError, Tensor, call, in_fresh_process, launch, library


@contextlib.contextmanager
def failing(fault):
    call("devicehubEmulatorFail", fault.encode())
    try:
        yield
    finally:
        library().devicehubEmulatorFail(None)


def step():
    x = Tensor.of([1])
    launch("aclnnInplaceMuls", x, 2)
    return x.read()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("allocation:2", "^207001: aclrtMalloc"),
        ("copy:3", "aclrtMemcpy"),
        ("launch:2", r"aclnnInplaceMuls \("),
        ("sync:2", "aclrtSynchronizeDevice"),
        ("kernel:2", "aclrtSynchronizeDevice.*aclnnInplaceMuls failed on its stream"),
        ("aclnnInplaceMulsGetWorkspaceSize:2", "GetWorkspaceSize"),
    ],
)
def test_the_nth_of_a_kind_fails_once(fault, message):
    with failing(fault):
        assert step() == 2
        with pytest.raises(CannError, match=f"{message}.*injected fault"):
            step()
        assert step() == 2


def test_a_lost_card_stays_lost():
    with failing("card:2"):
        assert step() == 2
        for _ in range(2):
            with pytest.raises(CannError, match="card is lost"):
                step()


@pytest.mark.parametrize("fault", ["launch", "launch:0", "launch:-1", "lunch:1"])
def test_a_fault_must_be_well_formed(fault):
    with pytest.raises(CannError, match="KIND:N"):
        call("devicehubEmulatorFail", fault.encode())


def test_the_settings_can_fail_initialisation():
    done = in_fresh_process("call('aclInit', None)", "fail=aclInit:1", check=False)
    assert "aclInit (emulated): injected fault" in done.stderr


def test_the_sanitizer_names_both_sides_of_each_race():
    code = """
        start()
        import re
        a, b = make("aclrtCreateStream"), make("aclrtCreateStream")
        def view(x, offset):
            return Tensor([2], storage=[4], strides=[2], offset=offset, address=x.address)
        def negate(x):
            launch("aclnnNeg", x, Tensor(x.shape), stream=b)
        def zero(x):
            launch("aclnnInplaceZero", x, stream=a)
        for case in [
            lambda x: negate(x),
            lambda x: x.peek(),
            lambda x: call("aclrtFree", x.address),
            lambda x: (order(a, b), negate(x), zero(x)),
            lambda x: (order(a, b), negate(x)),
            lambda x: (order(a, None), order(None, b), negate(x)),
            lambda x: (call("aclrtSynchronizeStream", a), negate(x), x.peek()),
            lambda x: (x.read(), zero(view(x, 0)), negate(view(x, 1))),
        ]:
            x = Tensor([4])
            launch("aclnnInplaceOne", x, stream=a)
            try:
                case(x)
                print("clean")
            except CannError as error:
                print(*re.findall(r"(acl\\w+) on .*? (reads|writes)", str(error)))
    """
    assert in_fresh_process(code, "sanitize=1").stdout.splitlines() == [
        "('aclnnNeg', 'reads') ('aclnnInplaceOne', 'writes')",
        "('aclrtMemcpy', 'reads') ('aclnnInplaceOne', 'writes')",
        "('aclrtFree', 'writes') ('aclnnInplaceOne', 'writes')",
        "('aclnnInplaceZero', 'writes') ('aclnnNeg', 'reads')",
        *["clean"] * 4,
    ]
