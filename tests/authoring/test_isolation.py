import functools
import os

import pytest

from devicehub.isolation import in_another_process


def test_a_result_comes_from_another_process_whatever_that_prints():
    assert in_another_process(os.getppid) == os.getpid()
    assert in_another_process(functools.partial(os.write, 1, b"noise")) == 5


@pytest.mark.parametrize(
    ("function", "message"),
    [(functools.partial(int, "x"), "ValueError: invalid literal"), (os.abort, "status -6")],
)
def test_its_failure_is_raised_here(function, message):
    with pytest.raises(RuntimeError, match=message):
        in_another_process(function)
