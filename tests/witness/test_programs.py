"""One program for each operator, under the genuine torch_npu and under our plugin.

To look at some of them by hand, see `run_programs.py`.
"""

import re
from pathlib import Path

import pytest
from processes import json_lines
from witness import comparison, evidence

HERE = Path(__file__).parent


def table(name):
    """By the pattern that starts each line, its other columns. Two spaces part them."""
    lines = (HERE / name).read_text().splitlines()
    rows = (re.split(r"  +", line) for line in lines if line and line[0] != "#")
    return {pattern: rest for pattern, *rest in rows}


def run(folder, client, pattern="", **variables):
    trace, report = folder / "trace", folder / "report"
    evidence.emulate(
        *(HERE / "run_programs.py", client, trace, report, pattern),
        options=["--trace", trace, "--sanitize"],
        genuine=client == "torch_npu",
        # Some of torch's samples come in the order of a set.
        PYTHONHASHSEED="0",
        **variables,
    )
    trace.unlink()
    return json_lines(report)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Its compatible mode picks the operators that behave like torch's. A few more programs
    reach those that it picks by default. Its task queue would not outlive an error."""
    compatible, default = map(tmp_path_factory.mktemp, ("compatible", "default"))
    return [
        *run(compatible, "torch_npu", TASK_QUEUE_ENABLE="0", TORCH_NPU_USE_COMPATIBLE_IMPL="1"),
        *run(
            default, "torch_npu", r"^(gelu\.|max_pool\.|native_layer_norm)", TASK_QUEUE_ENABLE="0"
        ),
    ]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return run(tmp_path_factory.mktemp("devicehub"), "devicehub")


def assert_only_known_failures(programs, *files):
    """Every pattern of the last file must be in use too."""
    tables = [table(name) for name in files]
    known = [pattern for each in tables for pattern in each]
    failed = {
        program["name"]: " ".join(
            [program["name"], *program["refusals"], *program["detail"].split()]
        )
        for program in programs
        if program["verdict"] in ("wrong", "error")
    }
    unexplained = [text for text in failed.values() if not any(re.search(p, text) for p in known)]
    assert not unexplained, "\n".join(unexplained)
    assert [p for p in tables[-1] if not any(re.search(p, text) for text in failed.values())] == []


def test_we_get_the_cpus_results(ours):
    assert_only_known_failures(ours, "our_failures.txt")
    assert sum(program["verdict"] == "right" for program in ours) > 2000


@evidence.needs_wheel
def test_torch_npu_gets_the_cpus_results(theirs):
    older = [f"failures_before_{later}.txt" for later in ("9.1", "9.0") if later > evidence.RELEASE]
    # On an older release a program may fail sooner, so only its own table is sure to be used up.
    assert_only_known_failures(theirs, "failures.txt", *older)
    assert sum(program["verdict"] == "right" for program in theirs) > 2000


@evidence.needs_wheel
def test_the_list_of_witnessed_operators_is_current(theirs):
    right = [program for program in theirs if program["verdict"] == "right"]
    names = sorted({name for p in right for name, _ in p["launches"] if name.startswith("acl")})
    listed = re.findall(r"^(\w+) witnessed", (HERE / "operators.txt").read_text(), re.M)
    if evidence.RELEASE < "9.1":
        assert len(set(listed) & set(names)) > 0.95 * len(listed)
        return
    assert listed == names, f"mend operators.txt for {set(listed) ^ set(names)}"


def explanations(known, text, difference):
    return {
        pattern
        for pattern, (_, *conditions) in known.items()
        if re.match(f"(?:{pattern}) ", text + " ")
        and all(comparison.CONDITIONS[name](difference) for name in conditions)
    }


@evidence.needs_wheel
def test_we_call_operators_as_torch_npu_does(theirs, ours):
    known = table("differences.txt")
    our_launches = {program["name"]: program["launches"] for program in ours}
    compared, used, unexplained = set(), set(), {}
    for program in theirs:
        pairs = comparison.paired_calls(program["launches"], our_launches[program["name"]])
        for operator, differences in pairs:
            compared.add(operator)
            for each in differences:
                what = f"{operator} {each.position} {each.aspect}"
                text = f"{what} {each.theirs} > {each.ours} in {program['name']}"
                used |= (patterns := explanations(known, text, each))
                if not patterns:
                    unexplained.setdefault(what, text)
    assert not unexplained, "\n".join(unexplained.values())
    assert len(compared) > 300
    # On an older release the clients call fewer operators.
    assert evidence.RELEASE < "9.1" or [line for line in known if line not in used] == []


def test_the_comparison_finds_what_differs():
    def tensor(shape, dtype="FLOAT", format="ND"):
        return {"dtype": dtype, "format": format, "shape": shape, "strides": []}

    theirs = [["aclnnX", [tensor([2]), tensor([3]), [tensor([1])], None, 1]]]
    ours = [["aclnnX", [tensor([3]), tensor([3], "INT32"), [tensor([1], format="NCL")], [0], 2]]]
    ((_, found),) = comparison.paired_calls(theirs, ours)
    aspects = ["shape", "dtype", "format", "presence", "value"]
    assert [difference[:2] for difference in found] == list(enumerate(aspects))
    for pair in ((theirs * 2, ours), (theirs, ours * 2)):
        assert list(comparison.paired_calls(*pair)) == [("aclnnX", found)]


@pytest.mark.parametrize(("axis", "explained"), [(-1, True), (-2, False)])
def test_a_known_difference_must_meet_its_condition(axis, explained):
    matrix = {"dtype": "FLOAT", "format": "ND", "shape": [2, 3]}
    (difference,) = comparison.differences_in([matrix, 1], [matrix, axis])
    text = f"aclnnIndexAdd 1 value 1 > {axis} in index_add/0"
    assert bool(explanations(table("differences.txt"), text, difference)) == explained


def undocumented(operator, arguments):
    entry = evidence.documents()[operator]
    if entry["a2"] is False:
        yield "is not on an A2"
    for (_, name), argument in zip(entry["params"], arguments, strict=True):
        for tensor in argument if isinstance(argument, list) else [argument]:
            # A tensor of shape [0] stands for an absent one.
            if not isinstance(tensor, dict) or tensor.get("shape", [0]) == [0]:
                continue
            dtypes = evidence.documented_dtypes(operator, name)
            if dtypes and tensor["dtype"] not in dtypes:
                yield f"{name} is {tensor['dtype']}"
            if len(tensor["shape"]) > entry.get("max_dims", {}).get(name, 8):
                yield f"{name} has {len(tensor['shape'])} dimensions"


@evidence.needs_shared
def test_our_calls_keep_to_the_documents(ours):
    launches = [launch for program in ours for launch in program["launches"]]
    assert len(launches) > 5000
    assert {
        f"{name}: {fault}" for name, given in launches for fault in undocumented(name, given)
    } == set()
