"""Everything here needs an interpreter of its own, so each one checks several things."""

import re
import sys
import textwrap

import pytest
from processes import (
    ROOT,
    TEST_PLUGINS,
    declare_plugins,
    environment,
    run,
    run_code,
    run_devicehub,
)

SOUND = "from opaque import *\nfrom devicehub.plugin import *\n"
KERNELS = SOUND + "@hookimpl\ndef devicehub_kernels(): return [{}]"
BROKEN = {
    "unimportable": ("import not_installed", "broken.*not_installed.*Reinstall"),
    "misspelt": (SOUND + "@hookimpl\ndef devicehub_kernel(): ...", "mean 'devicehub_kernels'"),
    "incomplete": (
        "from opaque import devicehub_device",
        "lacks the hook devicehub_allocator.*/plugin_incomplete.py",
    ),
    "failing": (KERNELS.format("1 / 0"), "devicehub_kernels raised ZeroDivisionError"),
    "mistyped": (KERNELS.format("len"), "from devicehub_kernels: give a .*Kernel"),
    "unknown_op": (KERNELS.format("Kernel('aten::mmm', len)"), "no operator aten::mmm.*aten::mm"),
    "no_overload": (KERNELS.format("Kernel('aten::add', len)"), "nearest are .*aten::add.Tensor"),
    "too_few": (
        KERNELS.format("Kernel('aten::add.Tensor', lambda out, a, b: 0)"),
        r"devicehub_kernels.*parameters \(out, self, other, alpha\)",
    ),
    "changed": (
        KERNELS.format("Kernel('aten::mm', lambda *a: 0, arguments='self other')"),
        r"devicehub_kernels.*\(self other\), but this torch has .*mat2.*update",
    ),
    "unmarked": (SOUND + "def devicehub_kernels(): ...", "devicehub_kernels.*mark it"),
    "overasking": (
        SOUND + "@hookimpl\ndef devicehub_kernels(cards): ...",
        "(?s)devicehub_kernels.*cards",
    ),
    "bad_card": (
        SOUND + "@hookimpl\ndef devicehub_device(): return Device(['gpu'])",
        "'gpu' from devicehub_device: give a .*Card",
    ),
    "implicit": (KERNELS.format("Kernel('aten::dropout', len)"), "made of other operators"),
    "future": (
        "import ctypes\ntable = (ctypes.c_size_t * 9)(72, 99)\n"
        + KERNELS.format("Native(ctypes.addressof(table))"),
        "devicehub_kernels.*ABI version 99.*rebuild",
    ),
    "driverless": (
        KERNELS.format("1 / 0")
        + "\n@hookimpl\ndef devicehub_status(): return Status(False, 'no driver', 'Get one.')",
        "cannot run here: no driver. Get one.",
    ),
    "sim2": (SOUND, "lower-case letters"),
    "my-sim": (SOUND, "no digits or hyphens"),
    "xpu": (SOUND, "already uses the name"),
    "train": (SOUND, "already uses the name"),
}


@pytest.fixture(scope="module")
def with_broken_plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    for name, (source, _) in BROKEN.items():
        (folder / f"plugin_{name}.py".replace("-", "_")).write_text(source)
    declare_plugins(folder, **{name: f"plugin_{name}".replace("-", "_") for name in BROKEN})
    (folder / "eager.py").write_text("import torch\n" + SOUND)
    declare_plugins(folder, eager="eager", twice="opaque")
    declare_plugins(folder, twice="primitives")
    (folder / "project").mkdir()
    (folder / "project" / "project.py").write_text(SOUND)
    declare_plugins(folder, hidden="project")
    return environment(folder, TEST_PLUGINS)


def test_every_refusal_names_its_cause_and_leaves_torch_free(with_broken_plugins):
    causes = {name: cause for name, (_, cause) in BROKEN.items()}
    run_code(
        f"""
        import sys, pytest, devicehub
        def refused(cause, *name, **options):
            with pytest.raises(devicehub.ActivationError, match=cause):
                devicehub.use(*name, **options)

        available = {{plugin.name: plugin.available for plugin in devicehub.plugins()}}
        assert available["cpu_ref"] and not available["unimportable"]
        refused("installed are: .*cpu_ref.*mean 'npu'", "nppu")
        refused("DEVICEHUB_DEVICE")
        refused("one of", "cpu_ref", fallback="never")
        refused("no option turbo", "cpu_ref", turbo=True)
        refused("'eager' imports torch as it loads: move", "eager")
        refused("Several plugins are named 'twice' .*opaque.*primitives", "twice")
        refused("'hidden' has no hooks.*folder /.*/project as 'project'.*namespace", "hidden")
        assert "torch" not in sys.modules

        for name, cause in {causes!r}.items():
            refused(cause, name)
            refused(repr(name), name)
        import torch
        assert str(torch.accelerator.current_accelerator()) in ("None", "cuda")
        assert torch.get_device_module() in (torch.cpu, torch.cuda)

        assert devicehub.use("cpu_ref") == devicehub.use("cpu_ref") == torch.device("cpu_ref")
        refused("'cpu_ref' is active.*compare", "npu")
        assert torch.get_device_module() is torch.cpu_ref
        assert (torch.ones(2, device="cpu_ref") + 1).tolist() == [2, 2]
        """,
        env=with_broken_plugins,
    )


def test_another_backend_in_the_slot_and_another_torch_are_named():
    run_code("""
        import pytest, torch, devicehub
        real, torch.__version__ = torch.__version__, "1.7.0"
        with pytest.raises(devicehub.ActivationError, match="for torch 2.* 1.7.0 .*pip install"):
            devicehub.use("cpu_ref")
        torch.__version__ = real
        torch.utils.rename_privateuse1_backend("other")
        with pytest.raises(devicehub.ActivationError, match="'other'.*before .*devicehub run"):
            devicehub.use("cpu_ref")
    """)


def test_activation_after_a_cpu_backward_works_and_nothing_changed_before_it():
    run_code("""
        import importlib.util, sys, torch
        assert "devicehub._bridge" not in sys.modules and not importlib.util.find_spec("torch_npu")
        torch.ones(1, requires_grad=True).sum().backward()
        import devicehub
        devicehub.use("npu")
        torch.autograd.set_multithreading_enabled(True)
        x = torch.ones(2, device="npu:1", requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [2, 2]
    """)


def test_forking_is_safe_until_a_card_starts():
    run_code("""
        import os, devicehub
        devicehub.use("npu")
        import torch

        def in_child():
            if pid := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            try:
                os._exit(int(torch.ones(3, device="npu").sum()))
            except RuntimeError as error:
                os._exit(40 + ("'spawn'" in str(error)))

        assert torch.npu.device_count() == 2 and torch.npu.get_device_name()
        torch.manual_seed(0)
        assert in_child() == 3
        torch.ones(1, device="npu")
        assert in_child() == 41
    """)


def test_options_come_from_the_environment():
    done = run_code(
        "import torch; torch.ones(2, 2).npu().mm(torch.ones(2, 2).npu())",
        env=environment(
            DEVICEHUB_DEVICE="npu",
            DEVICEHUB_FALLBACK="error",
            DEVICEHUB_DISABLE_KERNELS="aten::erf, mm, bmm",
        ),
        check=False,
    )
    assert "FallbackError: aten::mm would run on the CPU" in done.stderr


REPORT = """
import multiprocessing, sys
import torch, torch_npu

def report():
    assert "devicehub_npu" in torch_npu.__file__
    sys.stdout.write(f"sum {torch.ones(2).npu().sum().item()} {sys.argv[1:]}\\n")
"""


def script(folder, text):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(text))
    return path


@pytest.mark.parametrize("first", ["devicehub", "torch", "torch_npu"])
def test_run_whatever_is_imported_first_and_beside_the_genuine_torch_npu(tmp_path, first):
    genuine = ROOT / ".witness"
    assert genuine.is_dir(), "run `make test`, which installs the genuine wheel there"
    path = script(tmp_path, f"import {first}\n{REPORT}\nreport()")
    done = run_devicehub(
        "run", "-d", "npu", path, "-d", "a b", "--", "-m", env=environment(genuine)
    )
    assert done.stdout == "sum 2.0 ['-d', 'a b', '--', '-m']\n"


def test_use_before_torch_keeps_the_genuine_torch_npu_out():
    code = f"import devicehub; devicehub.use('npu')\n{REPORT}\nreport()"
    assert run("-c", code, env=environment(ROOT / ".witness")).stdout == "sum 2.0 []\n"


def test_run_reaches_torchruns_children_and_theirs(tmp_path):
    path = script(
        tmp_path,
        REPORT + "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=report).start()\n",
    )
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", path]
    assert run_devicehub("run", "-d", "npu", *launch).stdout.count("sum 2.0") == 2


def test_run_keeps_an_existing_sitecustomize_and_the_exit_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 7")
    code = "import sitecustomize, sys; sys.exit(sitecustomize.MARK + ('torch' in sys.modules))"
    command = ["run", "-d", "npu", "--", "sh", "-c", '"$0" -c "$1"', sys.executable, code]
    assert run_devicehub(*command, env=environment(tmp_path), check=False).returncode == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-d", "gpu", "x.py"], "No plugin is named 'gpu'"),
        (["-d", "npu"], "give a script"),
        (["-d", "npu", "--", "no-such-command"], "cannot run no-such-command"),
    ],
)
def test_run_refuses_what_it_cannot_start(arguments, message):
    done = run_devicehub("run", *arguments, check=False)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_list_shows_the_cards_and_says_emulated():
    listing = run_devicehub("list", env=environment(COLUMNS="200")).stdout
    assert all(word in listing for word in ("cpu_ref:1", "npu:1", "Ascend910B", "emulated"))


@pytest.mark.parametrize("name", ["unimportable", "unknown_op"])
def test_doctor_gives_the_cause(with_broken_plugins, name):
    done = run_devicehub("doctor", "-d", name, env=with_broken_plugins, check=False)
    assert done.returncode == 1
    assert re.search(f"FAIL {name}: .*{BROKEN[name][1]}", done.stdout)
