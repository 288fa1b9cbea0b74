"""The share of eager's launches that Hugging Face's models make when they are compiled."""

from fusion import launches

#: For the forward pass, and for a training step.
MOST = {"qwen3": (0.4, 0.5), "llama": (0.4, 0.5), "bert": (0.8, 0.8)}
CASES = [
    ("qwen3", "bfloat16", "sdpa", "none"),
    ("llama", "autocast", "eager", "padded"),
    ("bert", "float32", "sdpa", "padded"),
]


def test_compiled_models_launch_less():
    for case, found in zip(CASES, launches.measure(2, CASES), strict=True):
        for (eager, compiled), most in zip(found.values(), MOST[case[0]], strict=True):
            assert 0 < sum(compiled.values()) <= most * sum(eager.values()), (case, compiled)
