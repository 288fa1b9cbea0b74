"""Finding and driving a CANN that is laid out as a real installation is."""

import os
import re
import subprocess

import pytest
from devicehub_npu import emulate, library, runtime
from processes import run_code, run_on

EMULATED = emulate.installation() / "lib64"

# A library that has only the given operators, and hands them on to the emulator's.
FORWARDER = """
#include <dlfcn.h>
typedef int Function(void*, void*, void*, void*, void*, void*);
#define FORWARD(name) int name(void* a, void* b, void* c, void* d, void* e, void* f) { \\
  return ((Function*)dlsym(dlopen(OPAPI, RTLD_LAZY), #name))(a, b, c, d, e, f); }
"""


def compile_library(path, source, *options):
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *options]
    subprocess.run(command, input=source, text=True, check=True)


def forward(path, *names):
    source = FORWARDER + "".join(
        f"FORWARD(aclnn{name}) FORWARD(aclnn{name}GetWorkspaceSize)\n" for name in names
    )
    compile_library(path, source, f'-DOPAPI="{EMULATED}/libopapi.so"', "-ldl")


def override_runtime(home, source):
    """Put functions of our own in front of the emulator's runtime."""
    path = home / "lib64/libascendcl.so"
    path.unlink()
    linking = [f"-L{EMULATED}", f"-Wl,-rpath,{EMULATED}", "-Wl,--no-as-needed", "-lascendcl"]
    compile_library(path, source, *linking)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An installation with a runtime and no operators yet."""
    (tmp_path / "lib64").mkdir()
    for name in ("libascendcl.so", "libnnopbase.so"):
        (tmp_path / "lib64" / name).symlink_to(EMULATED / name)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.delenv("DEVICEHUB_EMULATE", raising=False)
    return tmp_path


def test_the_library_imports_nothing_of_torch_cann_or_the_emulator():
    symbols = subprocess.check_output(["nm", "-DCu", library.PATH], text=True)
    assert "dlopen" in symbols
    assert not re.findall(r".*(?:\bat::|c10|torch|\bacl|emulat).*", symbols)
    dynamic = subprocess.check_output(["readelf", "-d", library.PATH], text=True)
    needed = {name.split(".")[0] for name in re.findall(r"NEEDED.*\[(.*)\]", dynamic)}
    system = {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"}
    assert all(name in system or name.startswith("ld-linux") for name in needed)


def test_a_single_operator_library_under_the_new_runtime_name(home):
    (home / "lib64/libascendcl.so").rename(home / "lib64/libacl_rt.so")
    (home / "lib64/libopapi.so").symlink_to(EMULATED / "libopapi.so")
    code = "assert (torch.arange(3, device=device) * 2).tolist() == [0, 2, 4]"
    done = run_on("npu", code, {"fallback": "error", "emulate": False})
    assert not done.stderr


def test_split_libraries_are_searched_and_a_missing_operator_is_declined(home):
    forward(home / "lib64/libopapi_math.so", "Add")
    forward(home / "lib64/libopapi_nn.so", "Relu")
    (home / "lib64/libopapi.so").write_text("not to be mixed with the split libraries")
    code = """
        x = torch.tensor([-1.0, 2.0]).to(device)
        with devicehub.routes() as routes:
            y = (x + x).relu() * x
        assert y.tolist() == [0, 8]
        assert {"aten::add.Tensor", "aten::relu"} <= set(routes.native), routes.native
        assert set(routes.fallback) == {"aten::mul.Tensor"}, routes.fallback
    """
    done = run_on("npu", code)
    assert "this CANN installation lacks aclnnMul" in done.stderr


FIRST_USE = """
    for attempt in range(2):
        try:
            torch.ones(1, device=device)
        except RuntimeError as error:
            print(error)
"""


def test_a_failing_init_is_an_error_with_canns_message(home):
    (home / "lib64/libopapi.so").symlink_to(EMULATED / "libopapi.so")
    override_runtime(
        home,
        "int aclInit(const char* path) { return 500000; }"
        'const char* aclGetRecentErrMsg(void) { return "the driver is too old"; }',
    )
    done = run_on("npu", FIRST_USE)
    assert done.stdout.count("aclInit returned error 500000: the driver is too old") == 2
    assert "emulated" not in done.stderr


def test_an_installation_without_operators_says_so(home):
    assert "install CANN's operator package" in run_on("npu", FIRST_USE).stdout


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("int aclrtGetDeviceCount(unsigned* count) { return *count = 0; }", "CANN finds no card"),
        ("int aclrtGetDeviceCount(unsigned* count) { return 507899; }", "error 507899"),
        (
            "#include <string.h>\n"
            'int aclsysGetCANNVersion(int name, char* text) { strcpy(text, "8.2.RC1"); return 0; }',
            "CANN 8.2.RC1 is older than 8.5",
        ),
        (None, "cannot be loaded"),
    ],
)
def test_a_broken_installation_is_never_replaced_by_the_emulator(home, source, cause):
    if source:
        override_runtime(home, source)
    else:
        (home / "lib64/libascendcl.so").unlink()
    status = runtime.status()
    assert not status.available
    assert cause in status.summary
    assert "emulate=True" in status.remedy
    assert cause in run_code("import devicehub; devicehub.use('npu')", check=False).stderr


def test_the_choice_of_runtime(monkeypatch, tmp_path):
    for name in ("ASCEND_HOME_PATH", "LD_LIBRARY_PATH", "DEVICEHUB_EMULATE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(runtime, "DEFAULT_HOMES", (tmp_path / "cann",))
    monkeypatch.setattr(runtime, "DRIVER_NODE", tmp_path / "driver")
    assert runtime.choose(None) == (EMULATED, True, False)
    with pytest.raises(runtime.Unusable, match="no CANN and no Ascend card"):
        runtime.choose(False)

    (tmp_path / "driver").touch()
    with pytest.raises(runtime.Unusable, match="driver, but no CANN"):
        runtime.choose(None)

    (tmp_path / "cann").mkdir()
    assert runtime.choose(None) == (tmp_path / "cann/lib64", False, True)
    monkeypatch.setenv("DEVICEHUB_EMULATE", "1")
    assert runtime.choose(None) == (EMULATED, True, True)
    assert not runtime.choose(False).emulated
    monkeypatch.setenv("DEVICEHUB_EMULATE", "maybe")
    with pytest.raises(runtime.Unusable, match="Set it to 1 or 0"):
        runtime.choose(None)


def test_another_chip_gets_a_notice_and_declines_what_phase_one_fails(home):
    override_runtime(home, 'const char* aclrtGetSocName(void) { return "Ascend310P3"; }')
    failing = (
        "int aclnnNeg(void) { return 0; } int aclnnNegGetWorkspaceSize(void) { return 561107; }"
    )
    compile_library(home / "lib64/libopapi_math.so", failing)
    program = "print((-torch.tensor([1.0]).to(device)).item())"
    done = run_on("npu", program)
    assert done.stdout == "-1.0" + os.linesep
    assert "Ascend310P3 is not a chip that the npu plugin targets" in done.stderr

    override_runtime(home, 'const char* aclrtGetSocName(void) { return "Ascend910_9391"; }')
    failed = run_on("npu", program, check=False)
    assert "aclnnNegGetWorkspaceSize returned error 561107" in failed.stderr
    assert "not a chip" not in failed.stderr


@pytest.mark.parametrize("status", [161001, 161002, 361001, 561002, 561103])
def test_each_status_of_a_refusal_declines_with_canns_message(home, status):
    override_runtime(home, 'const char* aclGetRecentErrMsg(void) { return "no tiling fits"; }')
    refusing = f"int aclnnMul(void) {{}} int aclnnMulGetWorkspaceSize(void) {{ return {status}; }}"
    compile_library(home / "lib64/libopapi_math.so", refusing)
    code = """
        x = torch.tensor([3.0]).to(device)
        assert (x * x).item() == 9
    """
    done = run_on("npu", code)
    assert f"error {status}: no tiling fits" in done.stderr


def test_an_operator_library_that_cannot_be_loaded_costs_only_its_own_operators(home):
    forward(home / "lib64/libopapi_math.so", "Add")
    (home / "lib64/libopapi_cv.so").write_text("cut short")
    code = """
        x = torch.tensor([3.0]).to(device)
        with devicehub.routes() as routes:
            assert ((x + x) * x).item() == 18
        assert "aten::add.Tensor" in routes.native
    """
    done = run_on("npu", code)
    assert re.search("lacks aclnnMul; .*libopapi_cv.so cannot be loaded", done.stderr)
    (home / "lib64/libopapi_math.so").unlink()
    assert "no operator library can be loaded; " in run_on("npu", FIRST_USE).stdout


def test_cann_is_told_where_it_lies_when_only_the_library_path_shows_it(home, monkeypatch):
    (home / "share/info").mkdir(parents=True)
    (home / "lib64/libopapi.so").symlink_to(EMULATED / "libopapi.so")
    override_runtime(
        home,
        "#include <stdlib.h>\n#include <string.h>\n"
        "int aclsysGetCANNVersion(int name, char* text) {"
        '  strcpy(text, "9.1.0"); return getenv("ASCEND_HOME_PATH") ? 0 : 100003; }',
    )
    (home / "lib64/libascendcl.so").rename(home / "lib64/libacl_rt.so")
    monkeypatch.delenv("ASCEND_HOME_PATH")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(home / "lib64"))
    done = run_on("npu", FIRST_USE + "    import os; print(os.environ['ASCEND_OPP_PATH'])")
    assert done.stdout.strip() == str(home / "opp")


def test_threads_take_turns_in_a_phase_one_that_keeps_its_arguments_in_globals(home):
    exclusive = """
        #include <unistd.h>
        static _Atomic int inside;
        int aclnnThnnFusedLstmCell(void) {}
        int aclnnThnnFusedLstmCellGetWorkspaceSize(void) {
          if (inside++) _exit(3);
          usleep(200000);
          return --inside, 161002;
        }
    """
    compile_library(home / "lib64/libopapi_nn.so", exclusive)
    code = """
        from concurrent.futures import ThreadPoolExecutor

        def step(rows):
            gates, cell = torch.ones(rows, 8).to(device), torch.ones(rows, 2).to(device)
            return torch.ops.aten._thnn_fused_lstm_cell(gates, gates, cell)

        assert len(list(ThreadPoolExecutor(3).map(step, (1, 2, 3)))) == 3
    """
    run_on("npu", code, {"fallback": "allow"})
