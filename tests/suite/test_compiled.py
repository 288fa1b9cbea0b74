"""``--compiled``, and the brief run of a plugin that compiles each new shape."""

from devicehub.suite.selection import Selection

SUBJECTS = ["--op", "erf", "nn.functional.gelu", "tril", "--dtype", "float32"]


def test_a_sound_compiler_passes(suite):
    status, output, report = suite("graphed", "--compiled", *SUBJECTS)
    assert status == 0 and report.totals()["passed"] > 50, output
    assert "quick run of its compiler" in output


def test_hidden_writes_and_constants_are_not_lost(suite):
    subjects = ["--op", "nn.functional.batch_norm", "nonzero_static", "--dtype", "float32"]
    status, output, _ = suite("graphed", "--compiled", *subjects, "--check", "forward")
    assert status == 0, output


def test_a_miscompiled_operator_is_named_though_its_kernel_passes(suite):
    assert suite("miscompiled", *SUBJECTS)[0] == 0
    status, output, report = suite("miscompiled", "--compiled", *SUBJECTS)
    failed = {failure.case.partition("/")[0] for failure in report.unexpected}
    assert (status, failed) == (1, {"erf", "nn.functional.gelu"})
    assert "erf/float32/forward/" in output and " --compiled\n" in output


def test_a_plugin_without_a_compiler_is_refused(commands):
    status, output = commands.run("test", "-d", "declaring", "--compiled", "--op", "erf")
    assert status == 2 and "has no compiler" in output


def test_the_brief_run_is_a_part_of_the_quick_one_and_still_catches_the_fault(suite):
    runs = [suite("miscompiled", "--compiled", *SUBJECTS, how) for how in ("--brief", "--quick")]
    brief, quick = ({failure.case for failure in report.unexpected} for _, _, report in runs)
    assert brief < quick and any(case.startswith("erf/") for case in brief)


def test_the_brief_run_is_the_default_only_for_a_whole_run_that_compiles():
    assert Selection().by_default(compiles_each_shape=True).sampling == "brief"
    assert Selection(compiled=True).by_default(compiles_each_shape=False).sampling == "brief"
    assert Selection().by_default(compiles_each_shape=False).sampling == "quick"
    assert Selection(subjects=["mm"]).by_default(compiles_each_shape=True).sampling == "quick"
