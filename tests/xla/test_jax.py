"""examples/xla, on two of JAX's CPU devices."""

import json
import re
import textwrap
from importlib.util import find_spec

import pytest
from processes import ROOT, declare_plugins, environment, run_devicehub, run_on

EXAMPLE = ROOT / "examples" / "xla"
#: Counts the programs that XLA compiles, and those that it finds on disk.
COUNTING = """
import collections, jax.monitoring

events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
"""
pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="JAX needs Python 3.11")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    import tomllib

    folder = tmp_path_factory.mktemp("jax")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    declare_plugins(folder, **project["entry-points"]["devicehub"])
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XDG_CACHE_HOME": str(folder)}
    env = environment(folder, EXAMPLE, ROOT / "tests", HF_HUB_OFFLINE="1", **variables)
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    return env


def on_jax(code, env):
    return run_on("jax", COUNTING + textwrap.dedent(code), {"fallback": "error"}, env=env)


def test_it_is_short():
    files = [EXAMPLE / "pyproject.toml", *EXAMPLE.rglob("*.py")]
    files = [file for file in files if "build" not in file.relative_to(EXAMPLE).parts]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 500


def test_a_slice_of_the_suite(env, tmp_path):
    subjects = ["add", "sort", "scatter_add", "mm", "F.layer_norm", "runtime.streams"]
    options = ["-qj1", "--quick", "--dtype", "float32", "int64", "--json", tmp_path / "report.json"]
    checks = ["backward", "in-place-strided", "out", "extremes", "ties", "other-card", "contract"]
    run_devicehub("test", "-d", "jax", *options, "--check", *checks, "--op", *subjects, env=env)
    totals = json.loads((tmp_path / "report.json").read_text())["totals"]
    assert totals["passed"] == totals["cases"] > 20 and "fallback" not in totals["routes"]


def test_it_trains_the_demo_and_a_hugging_face_model(env):
    code = f"""
        import runpy, transformers

        demo = runpy.run_path({str(ROOT / "examples" / "demo.py")!r})
        for name in demo["TASKS"]:
            losses = demo["train"](name, device)
            assert losses[-1] < losses[0] / 2
            assert losses == pytest.approx(demo["train"](name, "cpu"), rel=1e-3)

        def train(device):
            torch.manual_seed(0)
            config = transformers.LlamaConfig(
                vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
                num_attention_heads=4, num_key_value_heads=2,
            )
            model = transformers.LlamaForCausalLM(config).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            tokens = torch.randint(32, (4, 8)).to(device)
            for _ in range(12):
                loss = model(tokens, labels=tokens).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
                yield loss.item(), events["compile_requests_use_cache"]

        losses, compiled = zip(*train("jax:1"))
        assert losses[-1] < losses[0] * 0.7
        assert losses == pytest.approx([loss for loss, _ in train("cpu")], rel=1e-3)
        assert 0 < compiled[2] == compiled[-1]
    """
    on_jax(code, env)


def test_compiled_training_with_a_changing_rate(env):
    code = """
        def train(device, compile):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(device)
            optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.05))
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            forward, step = compile(lambda x: model(x.T).square().mean()), compile(optimizer.step)
            for _ in range(8):
                loss = forward(torch.randn(8, 5).to(device))
                loss.backward(), step(), schedule.step(), optimizer.zero_grad()
                yield loss.item(), events["compile_requests_use_cache"]

        with devicehub.routes() as routes:
            losses, compiled = zip(*train(device, torch.compile))
        assert losses == pytest.approx([loss for loss, _ in train("cpu", lambda f: f)], rel=1e-4)
        assert 0 < compiled[2] == compiled[-1]
        assert routes.native["devicehub::compiled"] >= 3 * 8
    """
    on_jax(code, env)


def test_views_faults_and_leaks(env):
    code = """
        import gc
        from xla.random_programs import check

        for seed in range(3):
            check(device, seed, 30)

        x = torch.arange(4, device=device)
        for faulty, words in ((lambda: x[x + 1], "out of range"), (lambda: x // x, "by zero")):
            result = faulty() + 1
            with pytest.raises(RuntimeError, match=words):
                result.cpu()
            assert x.sum().item() == 6

        # A write donates its buffer to XLA, which must not show in a clone.
        ones = torch.ones(4, device=device)
        copies = [ones.clone(), ones.view(torch.int32).clone().view(torch.float32), ones * 1]
        for each in (ones, *copies):
            each.add_(1).add_(1)
        assert [each.tolist() for each in (ones, *copies)] == [[3] * 4] * 4

        # Its running count is a chain of updates, each of which reads the one before.
        bins, source = torch.tensor([0, 1, 1, 0, 1, 4, 2, 0, 0, 4]), torch.rand(5, 10)
        x = torch.zeros(5, 5, device=device)
        result = x.index_reduce(1, bins.to(device), source.to(device), "amax")
        assert result.cpu().equal(x.cpu().index_reduce(1, bins, source, "amax"))

        del x, result, ones, copies, each
        gc.collect(), torch.accelerator.synchronize()
        assert not [array for array in jax.live_arrays() if array.ndim]
        assert not jax.config.jax_enable_x64
    """
    on_jax(code, env)


def test_the_readme_runs_again_from_a_cache_that_no_one_else_can_write(env, tmp_path):
    code = re.search(r"```python\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S)[1]
    env, folder = env | {"XDG_CACHE_HOME": str(tmp_path)}, tmp_path / "devicehub-jax"
    on_jax(code + "assert events['cache_misses'] > 0", env)
    assert folder.stat().st_mode & 0o077 == 0

    afterwards = f"""
        import os
        from devicehub_jax.compiling import cache_on_disk

        assert events["cache_hits"] > 0 == events["cache_misses"]
        jax.config.update("jax_compilation_cache_dir", None)
        os.chmod({str(folder)!r}, 0o777)
        with pytest.warns(match="not cached on disk: others can write"):
            cache_on_disk()
        assert not jax.config.jax_compilation_cache_dir
    """
    on_jax(code + textwrap.dedent(afterwards), env)
