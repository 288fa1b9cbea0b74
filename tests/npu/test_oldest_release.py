"""The kernels' limits and the models, with the emulator posing as the oldest CANN that we serve."""

from processes import ROOT, environment, run


def test_limits_and_models_pass_on_cann_8_5():
    """`make releases` has the rest of the models' tests."""
    tests = "tests/npu/limits", "tests/models/test_models.py::test_outputs_and_gradients"
    env = environment(DEVICEHUB_EMULATOR="order=late,cann=8.5")
    done = run(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "npu", *tests, env=env, cwd=ROOT
    )
    assert " passed" in done.stdout
