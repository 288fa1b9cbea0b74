"""The examples on npu, with no fallback allowed, against a process that has no device."""

import json
from pathlib import Path

import pytest
from processes import environment, run, run_devicehub

DRIVER = Path(__file__).with_name("run_examples.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    env = environment(HF_HUB_OFFLINE="1")
    run(DRIVER, "cpu", folder, env=env)
    run_devicehub("run", "-d", "npu", "--fallback", "error", DRIVER, "npu", folder, env=env)
    return [json.loads((folder / f"{device}.json").read_text()) for device in ("npu", "cpu")]


def both(results, name):
    npu, cpu = (side[name] for side in results)
    assert (npu["device"], cpu["device"]) == ("npu", "cpu")
    return npu, cpu


def test_trainer_picks_the_npu_and_follows_the_cpu(results):
    npu, cpu = both(results, "fine_tune")
    assert len(npu["losses"]) == 8
    assert npu["losses"] == pytest.approx(cpu["losses"], rel=2 * 2**-7)  # two steps of bfloat16


def test_a_resumed_run_repeats_the_unbroken_one(results):
    run = results[0]["with_dropout"]
    assert "aten::native_dropout" in run["native"]
    assert run["resumed"] == run["losses"]


@pytest.mark.parametrize("name", ["lora", "accelerate_loop"])
def test_training_loops_give_the_cpus_losses(results, name):
    npu, cpu = both(results, name)
    assert npu["losses"] == pytest.approx(cpu["losses"], rel=1e-4)
    third = len(npu["losses"]) // 3
    assert sum(npu["losses"][-third:]) < sum(npu["losses"][:third])


def test_a_pipeline_gives_the_cpus_answers(results):
    npu, cpu = both(results, "fill_mask")
    assert npu["words"] == cpu["words"]
    assert npu["scores"] == pytest.approx(cpu["scores"], rel=1e-4)


def test_device_map_spreads_a_model_over_the_cards(results):
    npu, cpu = (side["device_map"] for side in results)
    assert (npu["devices"], cpu["devices"]) == (["npu:0", "npu:1"], ["cpu"])
    assert npu["text"] == cpu["text"]
    assert npu["best_logits"] == pytest.approx(cpu["best_logits"], rel=1e-4)


def test_diffusers_draws_the_cpus_image(results):
    npu, cpu = both(results, "diffusion")
    assert "aten::gelu" in npu["native"]
    assert len(set(npu["first_row"])) > 12
    assert npu["first_row"] == pytest.approx(cpu["first_row"], abs=1 / 255)


def test_activation_after_the_imports_works(results):
    late = results[1]["late"]
    assert late["fine_tune"]["device"] == "npu"
    assert late["fine_tune"]["losses"] == pytest.approx(
        results[0]["fine_tune"]["losses"], rel=2**-6
    )
    assert late["attention"] == pytest.approx(1)


def test_activation_after_accelerate_chose_the_cpu_says_what_to_change(results):
    refusal = results[1]["late"]["refusal"]
    assert "already chosen the device cpu" in refusal
    assert "devicehub.use('npu') before" in refusal
