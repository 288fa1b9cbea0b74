"""The process group on HCCL, and through the host. Huawei's own group witnesses the emulator."""

import pytest
from distributed import collective_checks, ranks
from witness import evidence

CHECKS = ranks.checks_of(collective_checks)
NEEDS_FORMATS = "check_packed_tensors"
GROUPS = {
    "hccl": ("npu", "default"),
    "host memory": ("cpu_ref", "default"),
    "opaque memory": ("opaque", "default"),
    "staged on streams": ("npu", "staged"),
}
# What torch_npu's own group offers.
WITNESSED = [
    "check_reductions_that_hccl_has",
    "check_broadcast",
    "check_all_gather",
    "check_all_gather_of_uneven_tensors",
    "check_reduce_scatter_of_lists",
    "check_reduce_scatter_of_uneven_tensors",
    "check_gather_and_scatter",
    "check_all_to_all",
    "check_send_and_recv",
    "check_a_batch_passes_tensors_round_a_ring",
    "check_objects",
    "check_subgroups",
    "check_a_barrier_waits_for_every_rank",
    "check_a_collective_proceeds_while_a_rank_does_something_else",
    "check_coalesced_forms",
    "check_functional_collectives",
    "check_order_against_the_callers_streams",
    "check_memory_outlives_work_that_nobody_waits_for",
]


@pytest.fixture(scope="module", params=GROUPS)
def launch(request, tmp_path_factory):
    plugin, backend = GROUPS[request.param]
    names = [name for name in CHECKS if plugin == "npu" or name != NEEDS_FORMATS]
    return ranks.Launch(collective_checks.__name__, names, tmp_path_factory, plugin, 3, backend)


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    module = collective_checks.__name__
    return ranks.Launch(module, WITNESSED, tmp_path_factory, "torch_npu", 3, "hccl")


@pytest.mark.parametrize("check", CHECKS)
def test_on_three_ranks(launch, check):
    if check == NEEDS_FORMATS and launch.plugin != "npu":
        pytest.skip("the plugin has no formats")
    launch.assert_passed(check)


def test_torch_has_no_complaint_about_the_group(launch):
    assert "No backend of type" not in launch.stderr


@evidence.needs_wheel
@pytest.mark.parametrize("check", WITNESSED)
def test_torch_npu_on_the_emulator(witness, check):
    witness.assert_passed(check)
