"""Unmodified vLLM and vllm-ascend on the emulator, with Huawei's wheel, against the CPU.

`make vllm` runs this in the environment that recipe.py makes.
"""

import contextlib
import copy
import functools
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import huggingface_hub.constants
import processes
import psutil
import pytest
import torch
from distributed.ranks import QUIET_AND_LOCAL
from witness import evidence

from . import models, recipe

HERE = Path(__file__).parent
PATIENCE = 1200  # seconds
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 128, "max_num_seqs": 4}
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
#: Of a log-probability. float16 has three digits, and the logits reach about 4, or 30 in SmolLM2.
#: Quantized models have none: an activation that rounds to another int8 moves them much further.
TOLERANCES = {"qwen3": 0.01, "qwen3_moe": 0.01, "smollm2": 0.05}


class Case(NamedTuple):
    model: str
    options: dict
    calls: tuple[str, ...]  # that this way of serving cannot do without
    launcher: str = ""
    emulator: str = "sanitize=1"


EAGER, TWO_CARDS = {"enforce_eager": True}, {"tensor_parallel_size": 2}
W8A8 = EAGER | {"quantization": "ascend"}
REPLAY, UPDATE = "aclmdlRIExecuteAsync", "aclmdlRICaptureTaskUpdateEnd"
CASES = {
    "dense": Case("qwen3", EAGER, ()),
    "experts": Case("qwen3_moe", EAGER, ("aclnnMoeGatingTopK", "aclnnGroupedMatmulV5")),
    "w8a8": Case("qwen3_w8a8", W8A8, ("aclnnAscendQuantV3", "aclnnQuantMatmulWeightNz")),
    # In float16, vllm-ascend would pass scales of a dtype that an A2 refuses.
    "w8a8_dynamic": Case(
        "qwen3_w8a8_dynamic", W8A8 | {"dtype": "bfloat16"}, ("aclnnDynamicQuantV2",)
    ),
    "piecewise_graphs": Case(
        "qwen3", {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, (REPLAY,)
    ),
    "full_graphs": Case("qwen3", {}, (REPLAY, UPDATE)),
    "two_cards": Case(
        "qwen3",
        EAGER | TWO_CARDS | {"distributed_executor_backend": "external_launcher"},
        ("HcclAllReduce",),
        launcher=TORCHRUN,
    ),
    # The second worker has a race, which docs/serving.md describes.
    "two_workers": Case(
        "qwen3_moe", TWO_CARDS, ("HcclAllReduce", REPLAY, UPDATE), emulator="order=late"
    ),
}


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return functools.cache(lambda name: getattr(models, name)(tmp_path_factory.mktemp(name)))


@contextlib.contextmanager
def started(script, folder, **variables):
    """Runs shell commands in the folder, which is also the home in which vLLM leaves its files."""
    environment = processes.environment(
        evidence.WHEEL,
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        HOME=str(folder),
        HF_HOME=huggingface_hub.constants.HF_HOME,
        HF_HUB_OFFLINE="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        **QUIET_AND_LOCAL,
        **variables,
    )
    with (folder / "log").open("w") as log:
        options = {"stdout": log, "stderr": log, "env": environment, "cwd": folder}
        shell = subprocess.Popen(["sh", "-ec", script], start_new_session=True, **options)
    try:
        yield shell
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
        print((folder / "log").read_text()[-20_000:])


def require_a_clean_log(folder):
    log = (folder / "log").read_text()
    assert "sanitizer: " not in log
    assert "fall back to run on the CPU" not in log


def compare(answers, expected, tolerance):
    assert [answer["tokens"] for answer in answers] == expected.tokens
    if tolerance:
        found = torch.tensor([answer["logprobs"] for answer in answers])
        torch.testing.assert_close(found, torch.tensor(expected.logprobs), rtol=0, atol=tolerance)


def generate(case, expected, folder, through=""):
    """Checks a case's tokens. ``through`` is a command to put between the emulator and Python."""
    options = {"model": str(expected.folder), "dtype": "float16", "skip_tokenizer_init": True}
    arguments = map(json.dumps, [options | SMALL | case.options, expected.prompts])
    program = shlex.join([str(HERE / "generate.py"), *arguments])
    script = f"devicehub emulate --trace trace -- {through} python {case.launcher} {program}"
    with started(script, folder, DEVICEHUB_EMULATOR=case.emulator) as shell:
        assert shell.wait(PATIENCE) == 0
    require_a_clean_log(folder)
    results = list(folder.glob("answers*.json"))
    assert len(results) == (2 if case.launcher else 1)
    for result in results:
        compare(json.loads(result.read_text()), expected, TOLERANCES.get(case.model))
    return Counter(line["call"] for line in processes.json_lines(folder / "trace"))


@pytest.mark.parametrize("name", CASES)
def test_it_generates_the_cpus_tokens(name, reference, tmp_path):
    case = CASES[name]
    calls = generate(case, reference(case.model), tmp_path)
    for call in ("aclnnFusedInferAttentionScoreV3", "aclnnScatterPaKvCache", *case.calls):
        assert calls[call] >= models.NEW_TOKENS - 1, (call, calls)
    assert (calls[UPDATE] > 0) == (UPDATE in case.calls)


def ask(path, **request):
    data, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(urllib.request.Request(f"http://127.0.0.1:8000/{path}", data, headers))


def test_the_manuals_server_answers_with_the_cpus_tokens(reference, tmp_path):
    expected = reference("smollm2")
    serve, request = recipe.commands("serving.md", "Serving with vLLM")
    # Another server on the manual's port would get the requests.
    socket.create_server(("127.0.0.1", 8000)).close()
    with started(serve, tmp_path) as shell:
        deadline = time.monotonic() + PATIENCE
        while "Application startup complete" not in (tmp_path / "log").read_text():
            assert shell.poll() is None and time.monotonic() < deadline
            time.sleep(1)
        reply = json.loads(subprocess.check_output(["sh", "-ec", request], timeout=PATIENCE))
        assert reply["choices"][0]["text"].startswith(" Paris")

        greedy = {"temperature": 0, "max_tokens": models.NEW_TOKENS, "ignore_eos": True}
        reply = ask(
            "v1/completions", prompt=expected.prompts, logprobs=0, return_token_ids=True, **greedy
        )
        answers = [
            {"tokens": choice["token_ids"], "logprobs": choice["logprobs"]["token_logprobs"]}
            for choice in json.load(reply)["choices"]
        ]
        compare(answers, expected, TOLERANCES["smollm2"])
        servers = psutil.Process(shell.pid).children(recursive=True)
        assert max(server.memory_info().rss for server in servers) < 8 << 30, "the cache has 29 GB"
    require_a_clean_log(tmp_path)


def test_the_manuals_recipe_runs_a_maintainers_tests(tmp_path):
    (script,) = recipe.commands("emulator.md", "Testing serving software")
    (tmp_path / "tests").mkdir()
    shutil.copy(HERE / "interpreted.py", tmp_path / "tests" / "test_kernels.py")
    with started(script, tmp_path) as shell:
        assert shell.wait(PATIENCE) == 0


def late_position(model):
    rotary = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: rotary(
        x, position_ids + (position_ids.shape[-1] == 1)
    )


def changed_values(change):
    def fault(model):
        values = model.model.layers[-1].self_attn.v_proj
        values.register_forward_hook(lambda _module, _inputs, output: change(output))

    return fault


def next_expert(model):
    router = model.model.layers[-1].mlp.gate
    router.weight.copy_(router.weight.roll(1, 0))


FAULTS = {
    "position": late_position,
    "head": changed_values(lambda values: values.roll(models.TINY["head_dim"], -1)),
    "second_block": changed_values(
        lambda values: values * (torch.arange(values.shape[1])[:, None] < 128)
    ),
    "expert": next_expert,
}


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (model, fault)
        for model in sorted({case.model for case in CASES.values()})
        for fault in FAULTS
        if fault != "expert" or "moe" in model
    ],
)
def test_a_fault_would_change_the_tokens(model, fault, reference):
    expected = reference(model)
    faulty = copy.deepcopy(expected.model)

    def tokens():
        return [models.greedy(faulty, [prompt])[0][0].tolist() for prompt in expected.prompts]

    assert tokens() == expected.tokens
    FAULTS[fault](faulty)
    assert tokens() != expected.tokens
