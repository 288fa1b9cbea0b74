"""A dozen of the architectures that ``make architectures`` compares, of as many kinds."""

import pytest
import torch
from architectures import sweep

NAMES = [
    *("swin", "beit", "falcon", "doge"),  # with an additive attention bias
    *("mixtral", "qwen3_moe", "deepseek_v3"),  # mixtures of experts
    *("gemma2", "mamba", "deberta-v2", "t5", "wav2vec2"),
]


def test_each_matches_a_process_that_has_only_the_cpu(tmp_path):
    assert sweep.sweep("npu", NAMES, tmp_path) == dict.fromkeys(NAMES, "matches")


@pytest.mark.parametrize("spoil", [lambda x: x * 1.002, lambda x: x * 0, lambda x: x / 0])
def test_a_small_gradient_that_is_wrong_is_noticed(spoil):
    expected = {"large": torch.full((9,), 100.0), "small": torch.ones(9)}
    assert sweep.difference([expected], [expected]) is None
    assert sweep.difference([{**expected, "small": spoil(expected["small"])}], [expected])


def test_compiled_models_are_fused_and_match_the_eager_ones(tmp_path):
    names = ["gemma2", "gptj"]
    assert sweep.sweep("npu", names, tmp_path, compiled=True) == dict.fromkeys(names, "matches")
    assert sweep.fused_operators(tmp_path).keys() >= {"npu::npu_rms_norm", "npu::_attend"}


def test_the_judge_notices_a_compiled_model_with_another_epsilon():
    def build(epsilon=1e-6):
        return torch.nn.RMSNorm(8, epsilon), {"x": torch.arange(32.0).view(4, 8).cos()}

    eager, spoiled = (sweep.results(*build(epsilon), "cpu") for epsilon in (1e-6, 1e-4))
    assert sweep.difference(spoiled, eager) is None
    assert sweep.beyond_rounding(eager, eager, build) is None
    assert sweep.beyond_rounding(spoiled, eager, build)
