"""Where two clients, running one program, call the same aclnn operator differently."""

import math
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

# Each client brings operands into shape with these as it sees fit.
PREPARATION = re.compile(r"aclnn(Cast|Inplace(Copy|Zero|One|FillScalar))")

# Larger operators are built from these. Where two clients build one differently, their calls have
# nothing to do with each other, so these are compared only where both take the same steps.
BUILDING_BLOCKS = re.compile(
    r"aclnn(Inplace)?((Add|Sub|Mul|Div|FloorDivide)s?|(Eq|Ne|Lt|Le|Gt|Ge)(Scalar|Tensor)|Pow\w+"
    r"|Logical\w+|Abs|Neg|Exp2?|Log|Sqrt|Reciprocal|Maximum|Minimum|Clamp\w*|SWhere|MaskedFill\w+"
    r"|Cat|Stack|ReduceSum|Mean|Amax|Amin|All|Any|Mm|Matmul|BatchMatMul|Arange|Gather|Index\w*"
    r"|Addmm|Bitwise\w+|Complex|Cumsum|Flip|ScatterAdd|Sort|Tril|Triu|Cast|Copy|Zero|One|FillScalar)"
)


class Difference(NamedTuple):
    """One aspect of one argument, and the two calls that it is in."""

    position: int
    aspect: str
    theirs: Any
    ours: Any
    their_call: list
    our_call: list

    @property
    def rank(self):
        return len(self.our_call[0]["shape"])


def is_broadcast(d):
    return list(np.broadcast_shapes(*(x["shape"] for x in d.their_call[:2]))) == d.ours


def leaves_out_the_cut(d):
    (padding,) = (each for each in d.their_call if isinstance(each, list))
    return min(padding) < 0 and [max(side, 0) for side in padding] in d.our_call


#: What a line of differences.txt can ask of two values, beyond what its pattern can say.
CONDITIONS = {
    "every axis": lambda d: d.ours == list(range(d.rank)),
    "same axis": lambda d: d.theirs == d.ours + d.rank,
    "the window": lambda d: d.ours == d.our_call[d.position - 1],
    "broadcast": is_broadcast,
    "same size": lambda d: math.prod(d.theirs) == math.prod(d.ours),
    "no empty member": lambda d: (
        [x["shape"] for x in d.their_call[0] if 0 not in x["shape"]]
        == [x["shape"] for x in d.our_call[0]]
    ),
    "no cut": leaves_out_the_cut,
    "same range": lambda d: d.our_call[1:3] == [0, d.their_call[2] - d.their_call[1]],
    "same float32": lambda d: float(np.float32(d.theirs)) == d.ours,
}


def aspects(argument):
    """What must agree in a traced argument. Strides, offsets and storage are each client's own."""
    if isinstance(argument, dict) and "shape" in argument:
        return {aspect: argument[aspect] for aspect in ("dtype", "format", "shape")}
    if isinstance(argument, dict):
        return {"value": argument["value"]}
    if isinstance(argument, list) and any(isinstance(member, dict) for member in argument):
        members = [aspects(member) for member in argument if member]
        return {aspect: [member[aspect] for member in members] for aspect in members[0]}
    return {"value": argument}


def differences_in(theirs, ours):
    for position, (a, b) in enumerate(zip(theirs, ours, strict=True)):
        if (a is None) != (b is None):
            yield Difference(position, "presence", a, b, theirs, ours)
            continue
        a, b = aspects(a), aspects(b)
        for name in a:
            if a[name] != b.get(name):
                yield Difference(position, name, a[name], b.get(name), theirs, ours)


def by_operator(launches):
    calls = defaultdict(list)
    for name, arguments in launches:
        calls[name].append(arguments)
    return calls


def steps(launches):
    return Counter(name for name, _ in launches if not PREPARATION.fullmatch(name))


def paired_calls(theirs, ours):
    """For each operator that both call, how each call differs from the other client's closest.

    Where one calls it more often, its further calls are steps that the other does not take.
    """
    same_steps = steps(theirs) == steps(ours)
    their_calls = by_operator(theirs)
    for name, calls in by_operator(ours).items():
        others = their_calls[name]
        if BUILDING_BLOCKS.fullmatch(name) and not (same_steps and len(calls) == len(others)):
            continue
        found = [[list(differences_in(other, call)) for other in others] for call in calls]
        for candidates in found if len(calls) <= len(others) else zip(*found, strict=True):
            yield name, min(candidates, key=len)
