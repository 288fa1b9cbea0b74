"""The stand-in's presence changes no library's results, on npu or on the CPU beside it."""

import functools
import json
from pathlib import Path

import pytest
from processes import environment, run, run_code

CASES = Path(__file__).with_name("library_cases.py")


@functools.cache
def results(*arguments):
    return json.loads(run(CASES, *arguments, env=environment(HF_HUB_OFFLINE="1")).stdout)


@pytest.mark.parametrize("order", ["before", "after"])
def test_results_are_those_of_a_process_without_it(order):
    expected, actual = results("cpu", "before"), results("npu", order)
    assert len(actual) == 2 * len(expected) > 0
    for name, values in actual.items():
        assert values == pytest.approx(expected[name.replace("npu", "cpu")], abs=2e-5), name


def test_continuous_batching_gives_the_tokens_of_generate():
    """transformers leaves out a wait between streams, which the default order forgives."""
    code = """
        import devicehub
        devicehub.use("npu")
        import torch, transformers as hf

        torch.manual_seed(0)
        heads = dict(head_dim=16, num_attention_heads=4, num_key_value_heads=2)
        config = hf.Qwen3Config(
            vocab_size=500, num_hidden_layers=2, hidden_size=64, intermediate_size=128,
            initializer_range=0.1, **heads,
        )
        model, prompt = hf.Qwen3ForCausalLM(config).eval().npu(), [5, 17, 99, 4, 250, 8]
        tokens = model.generate(torch.tensor([prompt]).npu(), max_new_tokens=6, do_sample=False)
        greedy = hf.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
        blocks = hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
        (batched,) = model.generate_batch(
            [prompt], generation_config=greedy, continuous_batching_config=blocks
        ).values()
        assert batched.generated_tokens == tokens[0, 6:].tolist()
    """
    run_code(code, env=environment(DEVICEHUB_EMULATOR=""))
