"""The kernels' limits and the models, with the emulator posing as the oldest CANN that we serve."""

from processes import ROOT, environment, run


def test_limits_and_models_pass_on_cann_8_5():
    folders = ROOT / "tests/npu/limits", ROOT / "tests/models"
    env = environment(DEVICEHUB_EMULATOR="order=late,cann=8.5")
    done = run("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "npu", *folders, env=env)
    assert " passed" in done.stdout
