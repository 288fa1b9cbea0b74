"""The emulator's prototypes and limits, against CANN's documents and headers."""

import re

import processes
from emulator import client
from witness import evidence

SOURCES = processes.ROOT / "plugins" / "npu" / "emulator"


def disagreements(op):
    entry = evidence.documents()[op["name"]]
    if entry["a2"] is False:
        yield "an A2 does not have it"
    if op["since"] != entry.get("seen_in", "8.5.0")[:3]:
        yield f"first released in {entry.get('seen_in')}"
    types = [
        re.sub(r"^int$", "int32_t", ctype.removeprefix("const ")) for ctype, _ in entry["params"]
    ]
    if types != [parameter["type"] for parameter in op["parameters"]]:
        yield f"takes {types}"
        return
    names = [name for _, name in entry["params"]]
    tensors = [
        (name, ours) for name, ours in zip(names, op["parameters"], strict=True) if "dtypes" in ours
    ]
    for name, ours in tensors:
        documented = evidence.documented_dtypes(op["name"], name)
        witnessed = evidence.UNDOCUMENTED_DTYPES.get((op["name"], name), set())
        twin = re.sub("^aclnn(Inplace)?", "", op["name"])
        witnessed = witnessed | evidence.ACCEPTED_BY_SOURCE.get(twin, set())
        if documented and (extra := set(ours["dtypes"]) - documented - witnessed):
            yield f"{name} does not take {sorted(extra)}"
    if op["most_rank"] > entry.get("max_dims", {}).get(tensors[0][0], 8):
        yield "takes fewer dimensions"


@evidence.needs_shared
def test_operators_take_no_more_than_the_documents_allow():
    assert len(client.operators()) > 600
    # The summary of the documents has only the operators that are named aclnn.
    summarised = {name: op for name, op in client.operators().items() if name.startswith("aclnn")}
    assert set(client.operators()) - set(summarised) == {"aclStft"}
    found = {name: list(disagreements(op)) for name, op in summarised.items()}
    assert {name: faults for name, faults in found.items() if faults} == {}


# Two parameters are alike if the calling convention treats them alike.
CHECK = """
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include "acl/acl.h"
#include "acl/acl_op_compiler.h"
template <class T> constexpr int shape() {
  if constexpr (std::is_void_v<T>) return 0;
  else if constexpr (std::is_pointer_v<T>) return -1;
  else return sizeof(T) + 100 * std::is_floating_point_v<T>;
}
template <class R, class... A>
auto shapes(R (*)(A...)) -> std::integer_sequence<int, shape<R>(), shape<A>()...>;
template <class R, class... A>
auto shapes(R (*)(A..., ...)) -> std::integer_sequence<int, shape<R>(), shape<A>()...>;
"""


def plain(declaration):
    """A parameter or result of ours, in types that need none of our headers."""
    declaration = re.sub(r"/\*.*?\*/", "", declaration).strip()
    if "*" in declaration:
        return "void*"
    kind = declaration.split()[0]
    others = {"DataType": "int32_t", "Format": "int32_t", "IpcHandle": "std::array<char, 64>"}
    return others.get(kind, kind)


@evidence.needs_wheel
def test_the_runtime_matches_the_headers_in_the_genuine_wheel():
    declared = "".join(
        file.read_text(errors="replace") for file in evidence.HEADERS.glob("acl/*.h")
    )
    ours = "".join(
        file.read_text() for file in [*SOURCES.glob("runtime/*.cpp"), SOURCES / "legacy.cpp"]
    )
    checks = []
    for result, name, parameters in re.findall(
        r"^ACL_API ([\w *]+?) ?(acl\w+)\((.*?)\) \{", ours, re.M | re.S
    ):
        if not re.search(rf"\b{name}\s*\(", declared):
            continue
        types = ", ".join(plain(each) for each in re.split(r",(?![^<]*>)", parameters) if each)
        own = f"decltype(shapes(({plain(result)} (*)({types}))0))"
        checks.append(f'static_assert(std::is_same_v<{own}, decltype(shapes(&{name}))>, "{name}");')
    assert len(checks) > 70
    assert not evidence.compile_errors(CHECK + "\n".join(checks))
