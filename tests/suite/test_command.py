"""``devicehub test``: choosing cases, what a plugin declares, and the report."""

import re

import pytest

TANH = ("--op", "tanh", "--dtype", "float32", "--check", "forward", "offset")


def cases(report):
    return [failure.case for failure in report.failures]


def test_routes_are_kept_apart(suite):
    options = ("--op", "tanh", "mm", "view", "--dtype", "float32", "--check", "forward", "--full")
    _, output, report = suite("opaque", *options)
    assert report.rows["tanh/float32"].routes == {"fallback": 1}
    assert "no kernel" in report.rows["tanh/float32"].forward_fallbacks["aten::tanh"]
    assert set(report.rows["view/float32"].routes) == {"view"}
    assert re.search(r"^tanh +1f", output, re.MULTILINE)
    assert "1 of 3 float32 OpInfo entries" in output

    _, output, report = suite("cpu_ref", *options)
    assert report.rows["tanh/float32"].routes == {"native": 1}
    assert "3 of 3 float32 OpInfo entries" in output
    assert "on the CPU" not in output


def test_the_operators_behind_fallbacks_are_named(suite):
    options = ("--dtype", "float32", "--check", "forward", "--full", "-q")
    _, output, _ = suite("opaque", "--op", "tanh", "nn.Tanh", "neg", *options)
    assert (
        "Most often on the CPU:\n"
        "  aten::tanh, in 2 subjects: the plugin has no kernel for it\n"
        "  aten::neg, in 1 subject: the plugin has no kernel for it\n\n"
    ) in output

    _, output, _ = suite("opaque", "--op", "contiguous", *options, "--check", "permuted")
    assert re.search(r"aten::copy_, in 1 subject: .*\n.*needs Takes.STRIDES", output)


def test_downloads_are_measured(suite):
    _, _, report = suite("opaque", *TANH)
    assert report.rows["tanh/float32"].downloaded == 20 * 20 * 4


def test_a_pass_says_what_it_rests_on(suite):
    subjects = {"empty": "shape", "randn": "distribution", "neg": "values"}
    _, _, report = suite("cpu_ref", "--op", *subjects, "--check", "forward")
    for subject, basis in subjects.items():
        assert basis in report.rows[f"{subject}/float32"].bases
    assert set(report.rows["empty/float32"].bases) == {"shape"}
    assert report.rows["neg/bool"].bases == {"error": 1}


@pytest.mark.parametrize(
    ("wanted", "among"),
    [
        ("aten::mm", "mm"),
        ("aten::add_.Tensor", "add"),
        ("gelu", "nn.functional.gelu"),
        ("F.relu", "nn.functional.relu"),
        ("F.hard*", "nn.functional.hardswish"),
        ("torch.nn.functional.relu", "nn.functional.relu"),
        ("nn.Tanh*", "nn.Tanhshrink"),
        ("aten::nll_loss_backward", "nn.functional.nll_loss"),
    ],
)
def test_operators_are_found_by_name(suite, wanted, among):
    _, _, report = suite("cpu_ref", "--op", wanted, "--dtype", "float32", "--check", "forward")
    assert f"{among}/float32" in report.rows
    assert len(report.rows) < 20


def test_failures_run_again_alike(suite, tmp_path):
    _, output, first = suite("ignored_offset", "--op", "tanh", "sigmoid", "--full")
    first.save(tmp_path / "first.json")
    _, _, second = suite("ignored_offset", "--failed", tmp_path / "first.json")
    assert len(first.failures) > 3
    assert second.failures == first.failures
    assert second.totals()["passed"] == 0

    (case,) = re.findall(r"--case (\S+)", output)
    assert cases(suite("ignored_offset", "--case", case)[2]) == [case]


def test_workers_agree_with_one_process(suite):
    options = ("--op", "tanh", "sum", "nn.Linear")
    assert (
        suite("ignored_offset", *options)[2].rows
        == suite("ignored_offset", *options, "-j3")[2].rows
    )


def test_expected_failures(suite, declare, tmp_path):
    file = tmp_path / "expected.txt"
    declare(expected_failures=file)
    as_windows_saves_it = {"encoding": "utf-8-sig", "newline": "\r\n"}
    text = "# Known.\nIt starts at\nthe storage.\n    tanh/float*/offset/*\n"
    file.write_text(text, **as_windows_saves_it)
    status, output, report = suite("declaring", *TANH)
    assert status == 0
    assert [failure.cause for failure in report.failures] == ["It starts at the storage."]
    assert "1 passed, 0 failed, 1 failed as expected (50.00%)" in output

    file.write_text("It starts at the storage.\n    tanh/float32/*/*\n")
    status, _, report = suite("declaring", *TANH)
    assert status == 1
    assert [(failure.case, failure.kind) for failure in report.unexpected] == [
        ("tanh/float32/forward/0", "unexpected-pass")
    ]


def test_a_failure_expected_of_any_sample_must_show_its_symptom(suite, declare, tmp_path):
    file = tmp_path / "expected.txt"
    declare(expected_failures=file)
    groups = "It starts at the storage.\n    tanh/*/offset  tanh/*/forward\n"
    file.write_text(groups + "    > [native] *: result 0: * values are wrong; *\n")
    status, output, report = suite("declaring", *TANH, "--exhaustive")
    assert (status, report.totals()["expected"], report.totals()["passed"]) == (0, 1, 1)
    assert "no sample failed: tanh/*/forward\n" in output

    file.write_text(groups + "    > [fallback] *\n    > [native] exception: *\n")
    status, _, report = suite("declaring", *TANH)
    assert (status, len(report.unexpected)) == (1, 1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("    tanh/float32/offset/0\n", "line 1: these cases have no cause"),
        ("A cause.\n    tanh\n", "line 2: tanh is not subject/dtype/check/sample"),
        ("A cause.\n", "has no cases"),
        ("A cause.\n    tanh/float32/offset\n", "needs a symptom"),
        (None, "Cannot read"),
    ],
)
def test_bad_expected_failures_are_refused(commands, declare, tmp_path, text, complaint):
    declare(expected_failures=tmp_path / "expected.txt")
    if text:
        (tmp_path / "expected.txt").write_text(text)
    status, output = commands.run("test", "-d", "declaring", *TANH)
    assert (status, complaint in output) == (2, True), output


def test_declared_dtypes(suite, commands, declare):
    declare(dtypes=["float16", "int64"])
    assert set(suite("declaring", "--op", "neg")[2].rows) == {"neg/float16", "neg/int64"}
    status, output = commands.run("test", "-d", "declaring", "--dtype", "float64")
    assert (status, "declares only float16, int64" in output) == (2, True)


@pytest.mark.parametrize(
    ("precision", "status"),
    [({"aten::addmm": 10}, 0), ({"aten::addmm": 20}, 1), ({"aten::mm": 10}, 1)],
)
def test_declared_precision(suite, declare, precision, status):
    declare(fault="truncated_mantissa", precision=precision)
    assert suite("declaring", "--op", "addmm", "--dtype", "float32")[0] == status


def test_require_hardware(suite, commands, declare):
    declare(emulated=True)
    status, output = commands.run("test", "-d", "declaring", "--require-hardware")
    assert (status, "declaring is emulated here" in output) == (2, True)
    _, output, report = suite("declaring", *TANH)
    assert report.emulated
    assert output.count("declaring (emulated)") == 2

    declare(emulated=False)
    _, output, report = suite("declaring", *TANH, "--require-hardware")
    assert (report.emulated, report.status) == (False, "a made-up card")
    assert "Please send" in output
    assert all(report.versions[key] for key in ("cards", "devicehub", "torch", "platform"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--op", "tanhh"], "Did you mean tanh"),
        (["--op", "F.reluu"], "Did you mean nn.functional.relu"),
        (["--op", "aten::nothing"], "Nothing in the suite is named aten::nothing"),
        (["--check", "sideways"], "No check is named sideways"),
        (["--dtype", "float8"], "invalid choice"),
        (["--case", "tanh"], "not named subject/dtype/check/sample"),
        (["--case", "tanh/float32/forward/999"], "No case fits"),
        (["--failed", "/no/such.json"], "Cannot read /no/such.json"),
        (["--failed", __file__], "is not a report"),
        (["--json", "/no/such/report.json"], "Cannot write the report"),
        (["-j0"], "must be more than 0"),
        (["-d", "nonesuch"], "No plugin is named 'nonesuch'"),
    ],
)
def test_bad_options_are_refused(commands, arguments, complaint):
    status, output = commands.run("test", "-d", "cpu_ref", *arguments)
    assert (status, complaint in output) == (2, True), output
    assert "Traceback" not in output
