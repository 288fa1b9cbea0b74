"""DDP, FSDP2, tensor and pipeline parallelism and SyncBatchNorm, on four ranks."""

import pytest
from distributed import parallel_checks, ranks

CHECKS = ranks.checks_of(parallel_checks)


@pytest.fixture(scope="module", params=["npu", "cpu_ref"])
def launch(request, tmp_path_factory):
    return ranks.Launch(parallel_checks.__name__, CHECKS, tmp_path_factory, request.param, size=4)


@pytest.mark.parametrize("check", CHECKS)
def test_it_matches_one_process(launch, check):
    launch.assert_passed(check)
