"""`--sanitize` catches what is planted, names both sides, and passes what is sound."""

import functools
import json
import re

import processes
import pytest
from emulator import client, misuses, races
from witness import evidence


@functools.cache
def errors_of_misuses():
    env = processes.environment(processes.ROOT / "tests", DEVICEHUB_EMULATOR="sanitize=1")
    return json.loads(processes.run("-m", misuses.__name__, env=env).stdout)


@pytest.mark.parametrize("name", misuses.CASES)
def test_a_bare_client(name):
    assert re.search(misuses.CASES[name].__doc__ or "^$", errors_of_misuses().get(name, ""))


@functools.cache
def errors_of_races(queue_mode):
    if queue_mode is None:
        launcher = ["-m", "devicehub", "run", "-d", "npu", races.__file__]
        done = evidence.emulate(*launcher, options=["--sanitize"], genuine=False)
    else:
        done = evidence.emulate(
            races.__file__, options=["--sanitize"], TASK_QUEUE_ENABLE=queue_mode
        )
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('["case')]
    return {name: errors for name, *errors in rows}


@pytest.mark.parametrize("name", races.CASES)
@pytest.mark.parametrize(
    "queue_mode",
    [
        pytest.param(None, id="devicehub"),
        *(pytest.param(mode, id=f"torch_npu-{mode}", marks=evidence.needs_wheel) for mode in "01"),
    ],
)
def test_a_pytorch_program(queue_mode, name):
    mended, faulty, printed = errors_of_races(queue_mode)[name]
    assert not mended
    if queue_mode is None and name == "case_graph_outlives_its_input":
        assert not faulty  # our graphs keep their inputs alive, so the program is sound
        return
    assert faulty.startswith("RuntimeError" if queue_mode else "AcceleratorError")
    assert re.search(f"sanitizer: {races.CASES[name].__doc__}", printed)
    # torch_npu leaves CANN's text out of some of its exceptions.
    assert queue_mode or re.search(races.CASES[name].__doc__, faulty)


@pytest.mark.parametrize(
    "program",
    [
        ["-m", "devicehub", "doctor", "-d", "npu", "--smoke"],
        [processes.ROOT / "examples" / "demo.py"],
    ],
    ids=["the suite's contract", "the demo"],
)
def test_sound_programs_are_clean(program):
    done = evidence.emulate(*program, options=["--sanitize", "--seed", 1], genuine=False)
    assert "sanitizer" not in done.stdout + done.stderr


def test_the_delays_vary_and_follow_the_seed():
    code = """
        start()
        x, event = Tensor([1]), new_event()
        for _ in range(40):
            call("aclrtRecordEvent", event, None)
            for _ in range(6):
                launch("aclnnInplaceZero", x)
            print(ask("aclrtQueryEventStatus", event), end="")
    """
    first, again, other = (
        client.in_fresh_process(code, f"sanitize=1,seed={seed}").stdout for seed in (1, 1, 2)
    )
    assert first == again != other
    assert set(first) == {"0", "1"}
